#pragma once

#include <atomic>
#include <string>

#include "runtime/comm/ring.h"
#include "runtime/comm/ring_operation.h"

namespace sortie {

// What all rings over host memory share: it checks calls, holds them back behind compute events,
// numbers them and reports how they end. A subclass moves the bytes.
class HostRing : public Ring {
 public:
  void wait(const Event& compute) final;
  Event send(std::span<const std::byte> data) final;
  Event receive(std::span<std::byte> data) final;
  Event all_reduce(const void* input, void* output, size_t elements, DType dtype) final;
  Event all_gather(std::span<std::byte> data) final;
  bool poll() final;
  bool reached(uint64_t mark) const final { return finished_.load() >= mark; }

 protected:
  HostRing(RingSpec spec, Doorbell& doorbell);

  // Takes operations in order, each once its compute has happened. Must not block.
  virtual void start(const RingOperation& operation) = 0;
  // Called while an operation is unfinished. Returns whether part of one moved.
  virtual bool advance() { return false; }

  // One thread, of the subclass's choice, calls these two.
  void finish_oldest() { finished_.store(finished_.load() + 1, std::memory_order_release); }
  void fail(const std::string& cause);
  bool failed() const { return failed_.load(); }

  // Throws RunError, with a cause for fail(), unless `member` makes the same call.
  void check_same(const Signature& mine, const Signature& theirs, size_t member) const;

  size_t members() const { return spec_.members.size(); }
  size_t me() const { return spec_.index; }
  Doorbell& doorbell() const { return doorbell_; }

 private:
  // A wait, or else an operation behind one.
  struct Held {
    Event compute;
    RingOperation operation;
  };

  void require(bool holds, const char* rule) const;
  Event enqueue(const RingOperation& operation);
  bool release_held();
  std::string describe(const Signature& signature, size_t member) const;

  RingSpec spec_;
  Doorbell& doorbell_;
  ReusedQueue<Held> held_;
  uint64_t enqueued_ = 0;
  uint64_t reported_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  std::atomic<bool> failed_ = false;
  std::string failure_;  // written before failed_
};

}  // namespace sortie
