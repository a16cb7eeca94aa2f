#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "carrier/bus/message_bus.h"
#include "carrier/carrier.h"
#include "carrier/control/control.h"
#include "runtime/comm/ring.h"

namespace sortie {

// Chooses shared memory or the network for each of a rank's rings and peers, and connects them.
class Links {
 public:
  // Learns which ranks share this one's host.
  Links(const PreparedJob& prepared, const CarrierSetup& setup, Control& control,
        Doorbell& doorbell);

  // Whether some peer's messages need CAF's middleman.
  bool networked() const { return !remote_peers_.empty(); }

  // How long to spin before sleeping: not at all unless every thread has a core.
  std::chrono::microseconds spin() const;

  // By their ids in the Plan; null where this rank is no member. They must not outlive this.
  std::vector<std::unique_ptr<Ring>> connect_rings();

  struct Buses {
    std::unique_ptr<MessageBus> local;  // each is null if it has no peer
    std::unique_ptr<MessageBus> remote;
  };
  Buses connect_buses(ActorHost& host, const std::function<void(const Message&)>& receiver);

  bool shares_memory_with(int rank) const { return neighbours_[rank]; }

 private:
  const PreparedJob& prepared_;
  const CarrierSetup& setup_;
  Control& control_;
  Doorbell& doorbell_;
  std::vector<bool> neighbours_;  // by rank
  std::vector<int> local_peers_;
  std::vector<int> remote_peers_;
  std::unique_ptr<RingLibrary> shared_memory_;
  std::unique_ptr<RingLibrary> gloo_;
};

}  // namespace sortie
