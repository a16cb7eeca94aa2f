// A transfer is its signature and then its bytes. Waking a thread costs more than a small transfer,
// so the issuing thread moves one itself, and a worker takes over only when it would block.
#include "carrier/bus/socket_link.h"

#include <fmt/core.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "base/text.h"
#include "carrier/control/greeting.h"
#include "runtime/comm/host_ring.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;

constexpr auto kConnectTimeout = 60s;
constexpr auto kSlice = 50ms;  // how soon a wait notices that the job has failed
// Larger transfers go to the worker at once, so that they overlap compute.
constexpr size_t kLargestEagerBytes = size_t{256} << 10;

// Wakes one thread when a socket is ready, once for each call of arm().
class SocketAlarm {
 public:
  SocketAlarm(int socket, uint32_t events)
      : epoll_(epoll_create1(EPOLL_CLOEXEC)), socket_(socket), events_(events) {
    epoll_event unarmed{.events = EPOLLONESHOT};
    if (epoll_ >= 0 && epoll_ctl(epoll_, EPOLL_CTL_ADD, socket_, &unarmed) == 0) return;
    const int error = errno;
    if (epoll_ >= 0) close(epoll_);
    throw RunError("cannot watch a socket: " + std::generic_category().message(error));
  }
  SocketAlarm(const SocketAlarm&) = delete;
  SocketAlarm& operator=(const SocketAlarm&) = delete;
  ~SocketAlarm() { close(epoll_); }

  void arm() const {
    epoll_event armed{.events = events_ | EPOLLONESHOT};
    epoll_ctl(epoll_, EPOLL_CTL_MOD, socket_, &armed);
  }

  // May return early.
  void wait() const {
    epoll_event fired{};
    epoll_wait(epoll_, &fired, 1, -1);
  }

 private:
  int epoll_;
  int socket_;
  uint32_t events_;
};

class SocketLink final : public HostRing {
 public:
  SocketLink(const RingSpec& spec, Doorbell& doorbell, Socket socket)
      : HostRing(spec, doorbell),
        socket_(std::move(socket)),
        alarm_(socket_.fd(), sends() ? EPOLLOUT : EPOLLIN),
        worker_([this] { work(); }) {}

  // What has been sent still arrives.
  ~SocketLink() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    socket_.shut_down();
    alarm_.arm();
    worker_.join();
  }

 private:
  enum class Mover { kNobody, kIssuer, kWorker };

  bool sends() const { return me() == 0; }

  void start(const RingOperation& operation) override {
    std::unique_lock lock(mutex_);
    transfers_.push(operation);
    if (mover_ != Mover::kNobody) return;
    mover_ = Mover::kIssuer;
    lock.unlock();
    if (operation.signature.bytes > kLargestEagerBytes) return leave_to_worker();
    move_all();
  }

  void leave_to_worker() {
    {
      const std::lock_guard lock(mutex_);
      mover_ = Mover::kWorker;
    }
    alarm_.arm();
  }

  void work() {
    while (!failed()) {
      alarm_.wait();
      std::unique_lock lock(mutex_);
      if (closing_) return;
      if (mover_ != Mover::kWorker) continue;
      lock.unlock();
      move_all();
    }
  }

  // The rest runs on the mover's thread. After a failure that stays the mover, so nothing follows.

  void move_all() try {
    for (auto transfer = next_transfer(false); transfer; transfer = next_transfer(true)) {
      if (!(sends() ? send_rest(*transfer) : receive_rest(*transfer))) return leave_to_worker();
      moved_ = 0;
      finish_oldest();
      doorbell().ring();
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }

  std::optional<RingOperation> next_transfer(bool finished_one) {
    const std::lock_guard lock(mutex_);
    if (finished_one) transfers_.pop();
    if (!transfers_.empty()) return transfers_.front();
    mover_ = Mover::kNobody;
    return std::nullopt;
  }

  // These two return whether the transfer is whole.

  bool send_rest(const RingOperation& transfer) {
    const auto part = [](const void* data, size_t bytes, size_t sent) {
      return iovec{const_cast<char*>(static_cast<const char*>(data)) + sent, bytes - sent};
    };
    while (moved_ < sizeof(Signature) + transfer.signature.bytes) {
      const size_t of_signature = std::min(moved_, sizeof(Signature));
      std::array parts = {part(&transfer.signature, sizeof(Signature), of_signature),
                          part(transfer.input, transfer.signature.bytes, moved_ - of_signature)};
      const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
      if (!count(sendmsg(socket_.fd(), &message, MSG_NOSIGNAL))) return false;
    }
    return true;
  }

  // The signature is read alone, so that a transfer of the wrong size writes nothing.
  bool receive_rest(const RingOperation& transfer) {
    if (!receive_until(0, std::as_writable_bytes(std::span(&announced_, 1)))) return false;
    check_same(transfer.signature, announced_, 0);
    return receive_until(sizeof(Signature), {transfer.output, transfer.signature.bytes});
  }

  bool receive_until(size_t offset, std::span<std::byte> part) {
    while (moved_ < offset + part.size()) {
      const std::span rest = part.subspan(moved_ - offset);
      if (!count(recv(socket_.fd(), rest.data(), rest.size(), 0))) return false;
    }
    return true;
  }

  // Takes a system call's result. Returns whether more may move at once.
  bool count(ssize_t result) {
    if (result > 0) {
      moved_ += result;
      return true;
    }
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    const std::string cause = result == 0 ? "it has left" : std::generic_category().message(errno);
    throw RunError(
        fmt::format("lost the connection to rank {} ({})", spec().members[1 - me()], cause));
  }

  const Socket socket_;
  const SocketAlarm alarm_;

  std::mutex mutex_;  // guards the rest of this block
  ReusedQueue<RingOperation> transfers_;
  Mover mover_ = Mover::kNobody;
  bool closing_ = false;

  size_t moved_ = 0;  // of the oldest transfer, with its signature
  Signature announced_;

  std::thread worker_;
};

std::string key(const RingSpec& spec, int member) {
  return fmt::format("socket/{}/{}", spec.name, member);
}

Socket call(const RingSpec& spec, const RingContext& context, const std::string& secret) {
  context.store.set(key(spec, 0), "");
  const Endpoint endpoint = Endpoint::parse(context.store.get(key(spec, 1)));
  const Deadline deadline = deadline_after(kConnectTimeout);
  Socket socket = Socket::connect(endpoint, deadline);
  greet(socket, secret, deadline);
  return socket;
}

Socket answer(const RingSpec& spec, const RingContext& context, const std::string& secret) {
  // The caller may be slow to get here, and the store has its own deadline for that.
  context.store.get(key(spec, 0));
  Socket listener = Socket::listen({context.address, 0});
  context.store.set(key(spec, 1), listener.local_endpoint().text());
  Gate gate(std::move(listener), secret);
  Poller poller;
  const Deadline deadline = deadline_after(kConnectTimeout);
  while (std::chrono::steady_clock::now() < deadline) {
    if (context.check) context.check();
    gate.watch(poller);
    poller.wait(kSlice);
    std::vector<Socket> admitted = gate.admit(poller);
    if (!admitted.empty()) return std::move(admitted.front());
  }
  throw RunError(fmt::format("it did not call within {} s", kConnectTimeout.count()));
}

}  // namespace

std::unique_ptr<Ring> connect_socket_link(const RingSpec& spec, const RingContext& context,
                                          const std::string& secret) try {
  Socket socket = (spec.index == 0 ? call : answer)(spec, context, secret);
  return std::make_unique<SocketLink>(spec, context.doorbell, std::move(socket));
} catch (const std::runtime_error& error) {
  throw RunError(fmt::format("cannot connect ring {} to rank {}: {}", quote(spec.name),
                             spec.members[1 - spec.index], error.what()));
}

}  // namespace sortie
