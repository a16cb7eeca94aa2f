// A link is a byte queue, in which each message follows its size.
#include <algorithm>
#include <cstdint>

#include "runtime/comm/byte_queue.h"
#include "runtime/comm/shared_ring.h"

namespace sortie {
namespace {

constexpr size_t kLeastCapacity = size_t{64} << 10;
constexpr size_t kMostCapacity = size_t{32} << 20;
constexpr size_t kRoomForSizes = size_t{8} << 10;
// Handed over at a time, so that the two ends of a large message copy at once.
constexpr size_t kPieceBytes = size_t{32} << 10;

// The position in the oldest message.
class LinkEnd : public SharedRing {
 protected:
  using SharedRing::SharedRing;

  size_t next_piece(uint64_t bytes) const { return std::min(kPieceBytes, bytes - copied_); }

  Step after_piece(uint64_t bytes) {
    if (copied_ < bytes) return Step::kMoved;
    past_size_ = false;
    copied_ = 0;
    return Step::kFinished;
  }

  bool past_size_ = false;
  size_t copied_ = 0;
};

class Sender final : public LinkEnd {
 public:
  explicit Sender(SharedRingParts parts) : LinkEnd(std::move(parts)), queue_(memory()) {}

 private:
  Step step(const RingOperation& operation) override {
    const uint64_t bytes = operation.signature.bytes;
    if (!queue_.has_room_or_ask(past_size_ ? 1 : sizeof bytes)) return Step::kBlocked;
    if (!std::exchange(past_size_, true)) queue_.write(std::as_bytes(std::span(&bytes, 1)));
    copied_ += queue_.write({operation.input + copied_, next_piece(bytes)});
    queue_.publish();
    ring_peers();
    return after_piece(bytes);
  }

  ByteWriter queue_;
};

class Receiver final : public LinkEnd {
 public:
  explicit Receiver(SharedRingParts parts) : LinkEnd(std::move(parts)), queue_(memory()) {}

 private:
  Step step(const RingOperation& operation) override {
    const uint64_t bytes = operation.signature.bytes;
    if (!queue_.has(past_size_ ? 1 : sizeof bytes)) return Step::kBlocked;
    if (!std::exchange(past_size_, true)) {
      Signature sent;
      queue_.read(std::as_writable_bytes(std::span(&sent.bytes, 1)));
      check_same(operation.signature, sent, 0);
    }
    copied_ += queue_.read({operation.output + copied_, next_piece(bytes)});
    if (queue_.release()) ring_peers();
    return after_piece(bytes);
  }

  ByteReader queue_;
};

}  // namespace

size_t shared_link_bytes(const RingSpec& spec) {
  const size_t capacity = std::clamp(spec.bytes, kLeastCapacity, kMostCapacity);
  return ByteQueue::memory_for(capacity + kRoomForSizes);
}

std::unique_ptr<Ring> make_shared_link(SharedRingParts parts) {
  if (parts.spec.index == 0) return std::make_unique<Sender>(std::move(parts));
  return std::make_unique<Receiver>(std::move(parts));
}

}  // namespace sortie
