#pragma once

#include <functional>
#include <memory>
#include <string>

#include "carrier/control/control.h"
#include "carrier/job/prepare.h"
#include "runtime/state/inventory.h"
#include "sortie/sortie.h"

namespace sortie {

class OpaqueWork;
class Ring;

// What the launcher and the tests can set beyond the public options.
struct CarrierSetup {
  CarrierOptions options;
  int listener = -1;    // rank 0: a socket that already listens on the master address
  std::string token;    // the job's secret
  bool quiet = false;   // no progress on standard error
  bool poison = false;  // fill each buffer with NaN as soon as it counts as released
  std::function<std::unique_ptr<Ring>(std::unique_ptr<Ring>)> wrap_ring;
  std::function<void(const Inventory&)> after_last_step;
  std::function<void(const std::shared_ptr<std::byte>&, size_t)> on_host_memory;  // see Device
  std::ostream* answers = nullptr;  // of a job that generates; by default standard output
  OpaqueWork* opaque = nullptr;     // of a Plan whose tasks are opaque

  std::string launch;       // what a launcher calls this start of the job; ranks must agree on it
  bool same_files = false;  // whoever started the ranks has seen to it that they read the same
  // See ControlOptions for these.
  bool spans_hosts = false;
  bool name_may_be_late = false;
  Requests* requests = nullptr;
  std::function<void(std::exception_ptr)> abandon;
};

std::chrono::milliseconds heartbeat_timeout(const Job& job);
std::chrono::milliseconds rendezvous_timeout(const Job& job);
std::chrono::milliseconds stall_timeout(const Job& job);

// How one of so many `ranks` meets the others. Throws InputError.
ControlOptions control_options(const Job& job, int ranks, const CarrierSetup& setup);

}  // namespace sortie
