// A transfer is its signature and then its bytes. Waking a thread costs more than a small transfer,
// so the issuing thread moves one itself, and a worker takes over only when it would block.
#include "carrier/bus/peer_socket.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/comm/host_ring.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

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
  SocketLink(const RingSpec& spec, Doorbell& doorbell, PeerSocket socket)
      : HostRing(spec, doorbell),
        socket_(std::move(socket)),
        alarm_(socket_.fd(), sends() ? EPOLLOUT : EPOLLIN),
        worker_([this] { work(); }) {}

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
      moved_ = signature_read_ = 0;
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
    return socket_.send(std::as_bytes(std::span(&transfer.signature, 1)),
                        {transfer.input, transfer.signature.bytes}, moved_);
  }

  // The signature is read alone, so that a transfer of the wrong size writes nothing.
  bool receive_rest(const RingOperation& transfer) {
    if (!socket_.receive(std::as_writable_bytes(std::span(&announced_, 1)), signature_read_)) {
      return false;
    }
    check_same(transfer.signature, announced_, 0);
    return socket_.receive({transfer.output, transfer.signature.bytes}, moved_);
  }

  const PeerSocket socket_;
  const SocketAlarm alarm_;

  std::mutex mutex_;  // guards the rest of this block
  ReusedQueue<RingOperation> transfers_;
  Mover mover_ = Mover::kNobody;
  bool closing_ = false;

  // Of the oldest transfer.
  size_t moved_ = 0;
  size_t signature_read_ = 0;
  Signature announced_;

  std::thread worker_;
};

}  // namespace

std::unique_ptr<Ring> make_socket_link(const RingSpec& spec, Doorbell& doorbell, PeerSocket peer) {
  return std::make_unique<SocketLink>(spec, doorbell, std::move(peer));
}

}  // namespace sortie
