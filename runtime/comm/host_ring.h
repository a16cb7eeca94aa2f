#pragma once

#include <atomic>
#include <string>

#include "runtime/comm/checked_ring.h"

namespace sortie {

// What all rings over host memory share: it holds calls back behind compute events, numbers them
// and reports how they end. A subclass moves the bytes.
class HostRing : public CheckedRing {
 public:
  void wait(const Event& compute) final;
  bool poll() final;
  bool rings_doorbell() const final { return true; }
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

  Doorbell& doorbell() const { return doorbell_; }

 private:
  // A wait, or else an operation behind one.
  struct Held {
    Event compute;
    RingOperation operation;
  };

  Event enqueue(const RingOperation& operation) final;
  bool release_held();

  Doorbell& doorbell_;
  ReusedQueue<Held> held_;
  uint64_t enqueued_ = 0;
  uint64_t reported_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  std::atomic<bool> failed_ = false;
  std::string failure_;  // written before failed_
};

}  // namespace sortie
