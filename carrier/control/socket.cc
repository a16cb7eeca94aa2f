#include "carrier/control/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <climits>
#include <memory>
#include <system_error>
#include <utility>

#include <sys/eventfd.h>
#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

std::string reason(int error) {
  return std::generic_category().message(error);
}

AddressList look_up(const Endpoint& endpoint) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const std::string port = std::to_string(endpoint.port);
  if (const int error = getaddrinfo(endpoint.host.c_str(), port.c_str(), &hints, &found)) {
    throw InputError(
        fmt::format("cannot find the host {}: {}. Check its name, or give its address.",
                    quote(endpoint.host), gai_strerror(error)));
  }
  return {found, freeaddrinfo};
}

Endpoint numeric(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (const int error = getnameinfo(address, size, host.data(), host.size(), port.data(),
                                    port.size(), NI_NUMERICHOST | NI_NUMERICSERV)) {
    throw RunError(fmt::format("cannot read a socket's address: {}", gai_strerror(error)));
  }
  return {host.data(), static_cast<uint16_t>(std::stoi(port.data()))};
}

Endpoint end_of(int fd, decltype(&getsockname) get_name) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  if (get_name(fd, address, &size) != 0) throw RunError(reason(errno));
  return numeric(address, size);
}

void enable(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof on);
}

// With SO_REUSEADDR, so that a port is free again as soon as its job has ended.
Socket open_socket(int family) {
  Socket opened(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (opened) enable(opened.fd(), SOL_SOCKET, SO_REUSEADDR);
  return opened;
}

int poll_timeout(std::chrono::milliseconds timeout) {
  return static_cast<int>(std::clamp<int64_t>(timeout.count(), 0, INT_MAX));
}

void await(int fd, short events, Deadline deadline) {
  while (true) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd watched{fd, events, 0};
    const int ready = poll(&watched, 1, poll_timeout(left));
    if (ready > 0) return;
    if (ready == 0) throw RunError("no answer");
    if (errno != EINTR) throw RunError(reason(errno));
  }
}

std::optional<size_t> bytes_moved(ssize_t result) {
  if (result > 0) return result;
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return std::nullopt;
}

bool is_ipv4(const Endpoint& endpoint) {
  return endpoint.host.find(':') == std::string::npos;
}

}  // namespace

Endpoint Endpoint::parse(std::string_view text) {
  const auto refuse = [&](std::string_view problem) {
    return InputError(
        fmt::format("the address {} {}. Write HOST:PORT, like 127.0.0.1:29500 or [::1]:29500.",
                    quote(text), problem));
  };
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) throw refuse("has no port");
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":[]") != std::string_view::npos) {
    throw refuse("needs brackets around its IPv6 host");
  }
  if (host.empty()) throw refuse("has no host");

  const char* end = text.data() + text.size();
  uint16_t port = 0;
  const auto parsed = std::from_chars(text.data() + colon + 1, end, port);
  if (parsed.ptr != end || port == 0) throw refuse("needs a port from 1 to 65535");
  return {std::string(host), port};
}

std::string Endpoint::text() const {
  return is_ipv4(*this) ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::vector<Endpoint> Endpoint::resolve() const {
  const AddressList list = look_up(*this);
  std::vector<Endpoint> found;
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    found.push_back(numeric(entry->ai_addr, entry->ai_addrlen));
  }
  std::stable_partition(found.begin(), found.end(), is_ipv4);
  return found;
}

bool Endpoint::is_loopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  in6_addr v6{};
  return inet_pton(AF_INET6, host.c_str(), &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6);
}

Socket::Socket(int fd) : fd_(fd) {
  if (fd < 0) return;
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
  enable(fd, IPPROTO_TCP, TCP_NODELAY);
}

Socket::Socket(Socket&& other) noexcept : fd_(other.release()) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  Socket taken(std::move(other));
  std::swap(fd_, taken.fd_);
  return *this;
}

Socket::~Socket() {
  if (fd_ >= 0) close(fd_);
}

Socket Socket::listen(const Endpoint& endpoint) {
  int error = 0;
  for (const Endpoint& candidate : endpoint.resolve()) {
    const AddressList address = look_up(candidate);
    Socket listener = open_socket(address->ai_family);
    if (listener && bind(listener.fd_, address->ai_addr, address->ai_addrlen) == 0 &&
        ::listen(listener.fd_, SOMAXCONN) == 0) {
      return listener;
    }
    error = errno;
    if (error == EADDRINUSE) break;
  }
  std::string_view advice;
  if (error == EADDRINUSE) advice = " The port is busy: choose another, or stop what uses it.";
  if (error == EADDRNOTAVAIL) advice = " Give an address of this host.";
  throw InputError(
      fmt::format("cannot listen on {}: {}.{}", printable(endpoint.text()), reason(error), advice));
}

Socket Socket::connect(const Endpoint& endpoint, Deadline deadline) {
  const AddressList address = look_up(endpoint);
  Socket connection = open_socket(address->ai_family);
  if (!connection) throw RunError(reason(errno));
  const int fd = connection.fd_;
  int error = ::connect(fd, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    await(fd, POLLOUT, deadline);
    socklen_t size = sizeof error;
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  // TCP connects a socket to itself when it is given the very port that it tries.
  if (error == 0 && end_of(fd, getsockname) == end_of(fd, getpeername)) error = ECONNREFUSED;
  if (error != 0) throw RunError(reason(error));
  return connection;
}

Socket Socket::accept() const {
  return Socket(accept4(fd_, nullptr, nullptr, SOCK_CLOEXEC));
}

int Socket::release() {
  return std::exchange(fd_, -1);
}

Socket Socket::duplicate() const {
  Socket copy(fcntl(fd_, F_DUPFD_CLOEXEC, 0));
  if (!copy) throw RunError("cannot duplicate a socket: " + reason(errno));
  return copy;
}

Endpoint Socket::local_endpoint() const {
  return end_of(fd_, getsockname);
}

std::optional<size_t> Socket::read_some(std::span<char> buffer) const {
  return bytes_moved(recv(fd_, buffer.data(), buffer.size(), 0));
}

std::optional<size_t> Socket::write_some(std::string_view bytes) const {
  return bytes_moved(send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::string Socket::read(size_t count, Deadline deadline) const {
  std::string bytes(count, '\0');
  for (std::span<char> rest = bytes; !rest.empty();) {
    await(fd_, POLLIN, deadline);
    const std::optional<size_t> moved = read_some(rest);
    if (!moved) throw RunError("the connection was closed");
    rest = rest.subspan(*moved);
  }
  return bytes;
}

void Socket::write(std::string_view bytes, Deadline deadline) const {
  while (!bytes.empty()) {
    await(fd_, POLLOUT, deadline);
    const std::optional<size_t> moved = write_some(bytes);
    if (!moved) throw RunError("the connection was closed");
    bytes.remove_prefix(*moved);
  }
}

void Socket::shut_down() const {
  shutdown(fd_, SHUT_RDWR);
}

Socket listen_on_loopback() {
  return Socket::listen({"127.0.0.1", 0});
}

void Poller::watch(int fd, bool for_writing_too) {
  watched_.push_back({fd, static_cast<short>(for_writing_too ? POLLIN | POLLOUT : POLLIN), 0});
}

void Poller::wait(std::chrono::milliseconds timeout) {
  if (poll(watched_.data(), watched_.size(), poll_timeout(timeout)) < 0 && errno != EINTR) {
    throw RunError("cannot wait for sockets: " + reason(errno));
  }
  ready_.clear();
  for (const pollfd& entry : watched_) {
    if (entry.revents != 0) ready_.push_back(entry.fd);
  }
  std::ranges::sort(ready_);
  watched_.clear();
}

bool Poller::ready(int fd) const {
  return std::ranges::binary_search(ready_, fd);
}

Interrupt::Interrupt() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (fd_ < 0) throw RunError("too many files are open. Raise the limit with `ulimit -n`.");
}

Interrupt::~Interrupt() {
  close(fd_);
}

void Interrupt::raise() const {
  eventfd_write(fd_, 1);
}

void Interrupt::clear() const {
  eventfd_t count = 0;
  eventfd_read(fd_, &count);
}

}  // namespace sortie
