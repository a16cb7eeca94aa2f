// A lock-free FIFO of bytes in shared memory, between one writer and one reader. Each end keeps a
// copy of the other's count, and reads the shared one only when its copy falls short.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/comm/shared_memory.h"
#include "runtime/comm/vector_loops.h"

namespace sortie {

// What the two ends share. Its memory starts zeroed, and is aligned to kCacheLinePair.
class ByteQueue {
 public:
  // Rounded up, so that queues can lie one after another.
  static constexpr size_t memory_for(size_t capacity) {
    return sizeof(Counts) + (capacity + kCacheLinePair - 1) / kCacheLinePair * kCacheLinePair;
  }

  explicit ByteQueue(std::span<std::byte> memory)
      : counts_(reinterpret_cast<Counts*>(memory.data())), bytes_(memory.subspan(sizeof(Counts))) {}

  size_t capacity() const { return bytes_.size(); }

 protected:
  struct Counts {
    alignas(kCacheLinePair) std::atomic<uint64_t> written;
    alignas(kCacheLinePair) std::atomic<uint64_t> read;
    alignas(kCacheLinePair) std::atomic<bool> writer_waits;
  };

  // Steps this end over the next bytes, up to where the queue wraps, and returns them.
  std::span<std::byte> advance(size_t at_most) {
    const auto run = bytes_.subspan(offset_, std::min(at_most, capacity() - offset_));
    offset_ = offset_ + run.size() == capacity() ? 0 : offset_ + run.size();
    mine_ += run.size();
    return run;
  }

  Counts* counts_;
  uint64_t mine_ = 0;
  uint64_t theirs_ = 0;

 private:
  std::span<std::byte> bytes_;
  size_t offset_ = 0;
};

class ByteWriter : public ByteQueue {
 public:
  using ByteQueue::ByteQueue;

  bool has_room(size_t bytes) {
    if (room() < bytes) theirs_ = counts_->read.load();
    return room() >= bytes;
  }

  // Like has_room(). After false, the reader's next release() returns true.
  bool has_room_or_ask(size_t bytes) {
    if (has_room(bytes)) return true;
    if (!counts_->writer_waits.load()) counts_->writer_waits.store(true);
    return has_room(bytes);
  }

  // Copies what fits, and returns its size.
  size_t write(std::span<const std::byte> data) {
    const size_t size = has_room(data.size()) ? data.size() : room();
    for (size_t done = 0; done < size;) {
      const auto run = advance(size - done);
      copy_across_cores(run.data(), data.data() + done, run.size());
      done += run.size();
    }
    return size;
  }

  // Shows the reader all that was written. Ring its doorbell next.
  void publish() { counts_->written.store(mine_, std::memory_order_release); }

 private:
  size_t room() const { return capacity() - (mine_ - theirs_); }
};

class ByteReader : public ByteQueue {
 public:
  using ByteQueue::ByteQueue;

  bool has(size_t bytes) {
    if (unread() < bytes) theirs_ = counts_->written.load(std::memory_order_acquire);
    return unread() >= bytes;
  }

  // Copies what has arrived, and returns its size.
  size_t read(std::span<std::byte> data) {
    const size_t size = has(data.size()) ? data.size() : unread();
    for (size_t done = 0; done < size;) {
      const auto run = advance(size - done);
      copy_across_cores(data.data() + done, run.data(), run.size());
      done += run.size();
    }
    return size;
  }

  // Gives back the room of all that was read. Returns whether to ring the writer's doorbell.
  // Sequentially consistent, as is has_room_or_ask(): one of the two sees the other's store.
  [[nodiscard]] bool release() {
    counts_->read.store(mine_);
    return counts_->writer_waits.load() && counts_->writer_waits.exchange(false);
  }

 private:
  size_t unread() const { return theirs_ - mine_; }
};

}  // namespace sortie
