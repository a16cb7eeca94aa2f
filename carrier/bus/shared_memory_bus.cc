#include <fmt/core.h>

#include <deque>
#include <map>
#include <span>
#include <type_traits>
#include <utility>

#include "carrier/bus/message_bus.h"
#include "runtime/comm/byte_queue.h"
#include "runtime/comm/peer_doorbells.h"
#include "runtime/comm/shared_memory.h"

namespace sortie {
namespace {

static_assert(std::is_trivially_copyable_v<Message>);

// Credits keep far fewer in flight, so the overflow is rarely used.
constexpr size_t kQueueMemory = ByteQueue::memory_for(2048 * sizeof(Message));

std::string queue_key(int from, int to) {
  return fmt::format("bus/shared/{}>{}", from, to);
}

std::string mapped_key(int from, int to) {
  return queue_key(from, to) + "/mapped";
}

// The two queues between this rank and one peer. Each lies in its reader's memory.
class PeerQueues {
 public:
  PeerQueues(SharedMemory incoming, SharedMemory outgoing, Doorbell& bell)
      : incoming_(std::move(incoming)),
        outgoing_(std::move(outgoing)),
        reader_(incoming_.bytes()),
        writer_(outgoing_.bytes()),
        bell_(bell) {}

  void send(const Message& message) {
    if (overflow_.empty() && write(message)) return announce();
    overflow_.push_back(message);
    send_overflow();
  }

  bool send_overflow() {
    bool moved = false;
    for (; !overflow_.empty() && write(overflow_.front()); moved = true) overflow_.pop_front();
    if (moved) announce();
    return moved;
  }

  bool receive(const std::function<void(const Message&)>& receiver) {
    if (!reader_.has(sizeof(Message))) return false;
    do {
      Message message;
      reader_.read(std::as_writable_bytes(std::span(&message, 1)));
      receiver(message);
    } while (reader_.has(sizeof(Message)));
    if (reader_.release()) bell_.ring();
    return true;
  }

 private:
  bool write(const Message& message) {
    if (!writer_.has_room_or_ask(sizeof message)) return false;
    writer_.write(std::as_bytes(std::span(&message, 1)));
    return true;
  }

  void announce() {
    writer_.publish();
    bell_.ring();
  }

  SharedMemory incoming_;
  SharedMemory outgoing_;
  ByteReader reader_;
  ByteWriter writer_;
  Doorbell& bell_;
  std::deque<Message> overflow_;
};

class SharedMemoryBus final : public MessageBus {
 public:
  explicit SharedMemoryBus(const BusOptions& options)
      : receiver_(options.receiver), bells_(options.store) {
    Store& store = options.store;
    std::vector<SharedMemory> incoming;
    for (const int peer : options.peers) {
      store.set(queue_key(peer, options.rank), incoming.emplace_back(kQueueMemory).address());
    }
    for (size_t i = 0; i < incoming.size(); ++i) {
      const int peer = options.peers[i];
      SharedMemory outgoing(store.get(queue_key(options.rank, peer)));
      peers_.try_emplace(peer, std::move(incoming[i]), std::move(outgoing), bells_.of(peer));
      store.set(mapped_key(options.rank, peer), "");
    }
    // Memory can be mapped only while its creator holds it.
    for (const int peer : options.peers) store.get(mapped_key(peer, options.rank));
  }

  void send(int rank, const Message& message) override { peers_.at(rank).send(message); }

  bool poll() override {
    bool moved = false;
    for (auto& [rank, queues] : peers_) {
      moved |= queues.send_overflow();
      moved |= queues.receive(receiver_);
    }
    return moved;
  }

 private:
  std::function<void(const Message&)> receiver_;
  PeerDoorbells bells_;
  std::map<int, PeerQueues> peers_;
};

}  // namespace

std::unique_ptr<MessageBus> connect_shared_memory_bus(const BusOptions& options) {
  return std::make_unique<SharedMemoryBus>(options);
}

}  // namespace sortie
