#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "carrier/bus/message_bus.h"
#include "carrier/control/control.h"
#include "carrier/host/cores.h"
#include "carrier/host/devices.h"
#include "carrier/session/setup.h"
#include "runtime/comm/ring.h"

namespace sortie {

// Chooses shared memory, the network or NCCL for each of a rank's rings and peers, and connects
// them.
class Links {
 public:
  // Learns what each rank has: its host, and so whether it shares this one's, its device and its
  // cores.
  Links(const PreparedJob& prepared, const CarrierSetup& setup, const Hardware& hardware,
        Control& control, Doorbell& doorbell);

  const DeviceChoice& devices() const { return devices_; }
  const std::optional<Gpu>& gpu() const { return gpu_; }  // this rank's
  const Threads& threads() const { return threads_; }

  // Whether some peer's messages need CAF's middleman.
  bool networked() const { return !remote_peers_.empty(); }

  // How long to spin before sleeping: not at all unless every thread has a core.
  std::chrono::microseconds spin() const;

  // By their ids in the Plan; null where this rank is no member. They must not outlive this.
  std::vector<std::unique_ptr<Ring>> connect_rings(Device& device);

  struct Buses {
    std::unique_ptr<MessageBus> local;  // each is null if it has no peer
    std::unique_ptr<MessageBus> remote;

    // See MessageBus.
    bool poll() const;
    bool flushed() const { return (!local || local->flushed()) && (!remote || remote->flushed()); }
  };
  Buses connect_buses(ActorHost& host, const std::function<void(const Message&)>& receiver,
                      const ParcelOptions& parcels);

  MessageBus& bus_to(int rank, const Buses& buses) const {
    return *(neighbours_[rank] ? buses.local : buses.remote);
  }

 private:
  RingLibrary& library_for(const std::vector<int>& members);

  const PreparedJob& prepared_;
  const CarrierSetup& setup_;
  Control& control_;
  Doorbell& doorbell_;
  std::string address_;
  Threads threads_;
  std::vector<bool> neighbours_;  // by rank
  DeviceChoice devices_;
  std::optional<Gpu> gpu_;
  std::vector<int> local_peers_;
  std::vector<int> remote_peers_;
  std::unique_ptr<RingLibrary> shared_memory_;
  std::unique_ptr<RingLibrary> network_;
  std::unique_ptr<RingLibrary> nccl_;
};

}  // namespace sortie
