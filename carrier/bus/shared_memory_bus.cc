#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include "carrier/bus/message_bus.h"
#include "carrier/bus/parcel_queues.h"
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

// The queues between this rank and one peer. Each lies in its reader's memory. Parcels have queues
// of their own, so that no message waits behind one.
class PeerQueues {
 public:
  PeerQueues(SharedMemory incoming, SharedMemory outgoing, Doorbell& bell, ParcelPool* pool)
      : incoming_(std::move(incoming)),
        outgoing_(std::move(outgoing)),
        reader_(incoming_.bytes().first(kQueueMemory)),
        writer_(outgoing_.bytes().first(kQueueMemory)),
        bell_(bell) {
    if (pool == nullptr) return;
    parcels.emplace(incoming_.bytes().subspan(kQueueMemory),
                    outgoing_.bytes().subspan(kQueueMemory), bell, *pool);
  }

  std::optional<ParcelQueues> parcels;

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
      : receiver_(options.receiver),
        parcel_receiver_(options.parcels.receiver),
        bells_(options.store) {
    Store& store = options.store;
    ParcelPool* const pool = options.parcels.pool;
    const size_t bytes =
        kQueueMemory + (pool != nullptr ? ByteQueue::memory_for(options.parcels.queue_bytes) : 0);
    std::vector<SharedMemory> incoming;
    for (const int peer : options.peers) {
      store.set(queue_key(peer, options.rank), incoming.emplace_back(bytes).address());
    }
    for (size_t i = 0; i < incoming.size(); ++i) {
      const int peer = options.peers[i];
      SharedMemory outgoing(store.get(queue_key(options.rank, peer)));
      peers_.try_emplace(peer, std::move(incoming[i]), std::move(outgoing), bells_.of(peer), pool);
      store.set(mapped_key(options.rank, peer), "");
    }
    // Memory can be mapped only while its creator holds it.
    for (const int peer : options.peers) store.get(mapped_key(peer, options.rank));
  }

  void send(int rank, const Message& message) override { peers_.at(rank).send(message); }
  void send(int rank, Parcel parcel) override { peers_.at(rank).parcels->send(std::move(parcel)); }

  bool flushed() const override {
    return std::ranges::all_of(peers_, [](const auto& peer) {
      return !peer.second.parcels || peer.second.parcels->flushed();
    });
  }

  bool poll() override {
    bool moved = false;
    for (auto& [rank, queues] : peers_) {
      moved |= queues.send_overflow();
      moved |= queues.receive(receiver_);
      if (!queues.parcels) continue;
      moved |= queues.parcels->send_more();
      moved |= queues.parcels->receive(parcel_receiver_);
    }
    return moved;
  }

 private:
  std::function<void(const Message&)> receiver_;
  std::function<void(Parcel)> parcel_receiver_;
  PeerDoorbells bells_;
  std::map<int, PeerQueues> peers_;
};

}  // namespace

std::unique_ptr<MessageBus> connect_shared_memory_bus(const BusOptions& options) {
  return std::make_unique<SharedMemoryBus>(options);
}

}  // namespace sortie
