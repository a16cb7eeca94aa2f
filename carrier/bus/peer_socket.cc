#include "carrier/bus/peer_socket.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "base/text.h"
#include "carrier/control/greeting.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;

std::string key(const RingSpec& spec, int from, int to) {
  return fmt::format("socket/{}/{} to {}", spec.name, from, to);
}

Socket await_caller(Gate gate, const RingContext& context) {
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

Socket connect_to_member(const RingSpec& spec, int member, const RingContext& context,
                         const std::string& secret) try {
  const auto [caller, answerer] = std::minmax(spec.index, member);
  const std::string call = key(spec, caller, answerer);
  const std::string answer = key(spec, answerer, caller);
  // Jobs on loopback may have no secret, and one's rank must not end up in another's ring.
  const std::string own_secret = secret + call;
  if (spec.index == caller) {
    context.store.set(call, "");
    const Endpoint endpoint = Endpoint::parse(context.store.get(answer));
    return call_gate(endpoint, own_secret, deadline_after(kConnectTimeout));
  }
  // The caller may be slow to get here, and the store has its own deadline for that.
  context.store.get(call);
  Socket listener = Socket::listen({context.address, 0});
  context.store.set(answer, listener.local_endpoint().text());
  return await_caller(Gate(std::move(listener), own_secret), context);
} catch (const std::runtime_error& error) {
  throw RunError(fmt::format("cannot connect ring {} to rank {}: {}", quote(spec.name),
                             spec.members[member], error.what()));
}

iovec piece_of(std::span<const std::byte> data) {
  return {const_cast<std::byte*>(data.data()), data.size()};
}

}  // namespace

PeerSocket::PeerSocket(const RingSpec& spec, int member, const RingContext& context,
                       const std::string& secret)
    : socket_(connect_to_member(spec, member, context, secret)),
      member_(member),
      rank_(spec.members[member]) {}

bool PeerSocket::send(std::span<const std::byte> head, std::span<const std::byte> body,
                      size_t& moved) const {
  while (moved < head.size() + body.size()) {
    const size_t of_head = std::min(moved, head.size());
    std::array pieces = {piece_of(head.subspan(of_head)), piece_of(body.subspan(moved - of_head))};
    const msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
    if (!count(sendmsg(fd(), &message, MSG_NOSIGNAL), moved)) return false;
  }
  return true;
}

bool PeerSocket::receive(std::span<std::byte> data, size_t& moved) const {
  while (moved < data.size()) {
    if (!count(recv(fd(), data.data() + moved, data.size() - moved, 0), moved)) return false;
  }
  return true;
}

// Takes a system call's result. Returns whether more may move at once.
bool PeerSocket::count(ssize_t result, size_t& moved) const {
  if (result > 0) {
    moved += result;
    return true;
  }
  if (result < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  const std::string cause = result == 0 ? "it has left" : std::generic_category().message(errno);
  throw RunError(fmt::format("lost the connection to rank {} ({})", rank_, cause));
}

}  // namespace sortie
