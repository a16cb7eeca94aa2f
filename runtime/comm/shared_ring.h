// Rings between the ranks of one host. They have no threads: the issuing thread moves the bytes.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "runtime/comm/host_ring.h"
#include "runtime/comm/shared_memory.h"
#include "sortie/errors.h"

namespace sortie {

// A connected ring's one segment, and the doorbells of its other members.
struct SharedRingParts {
  const RingSpec& spec;
  Doorbell& doorbell;
  SharedMemory memory;
  std::vector<Doorbell*> peers;
};

// Member 0 sizes the segment, and the others read the layout from its size.
size_t shared_link_bytes(const RingSpec& spec);
size_t shared_group_bytes(const RingSpec& spec);

std::unique_ptr<Ring> make_shared_link(SharedRingParts parts);
std::unique_ptr<Ring> make_shared_group(SharedRingParts parts);

class SharedRing : public HostRing {
 protected:
  explicit SharedRing(SharedRingParts parts)
      : HostRing(parts.spec, parts.doorbell),
        memory_(std::move(parts.memory)),
        peers_(std::move(parts.peers)) {}

  enum class Step { kBlocked, kMoved, kFinished };

  // Moves one piece of the oldest operation. After kBlocked, a peer will ring this rank's doorbell.
  virtual Step step(const RingOperation& operation) = 0;

  std::span<std::byte> memory() const { return memory_.bytes(); }

  void ring_peers() {
    for (Doorbell* peer : peers_) peer->ring();
  }

 private:
  void start(const RingOperation& operation) final {
    pending_.push(operation);
    run();
  }

  bool advance() final {
    run();
    return std::exchange(moved_, false);
  }

  void run() {
    try {
      while (!pending_.empty() && !failed()) {
        const Step result = step(pending_.front());
        if (result == Step::kBlocked) return;
        moved_ = true;
        if (result == Step::kFinished) {
          pending_.pop();
          finish_oldest();
        }
      }
    } catch (const RunError& error) {
      fail(error.what());
    }
  }

  SharedMemory memory_;
  std::vector<Doorbell*> peers_;
  ReusedQueue<RingOperation> pending_;
  bool moved_ = false;
};

}  // namespace sortie
