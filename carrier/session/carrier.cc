#include "carrier/session/carrier.h"

#include <fmt/core.h>

#include <cstdio>

#include "carrier/control/network.h"
#include "carrier/job/fingerprint.h"
#include "proto/views.h"

namespace sortie {
namespace {

std::chrono::milliseconds from_seconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

}  // namespace

std::chrono::milliseconds heartbeat_timeout(const Job& job) {
  return job.has_heartbeat_timeout() ? from_seconds(job.heartbeat_timeout())
                                     : ControlOptions().heartbeat_timeout;
}

std::chrono::milliseconds rendezvous_timeout(const Job& job) {
  return job.cluster().has_rendezvous_timeout() ? from_seconds(job.cluster().rendezvous_timeout())
                                                : ControlOptions().rendezvous_timeout;
}

ControlOptions control_options(const PreparedJob& prepared, const CarrierSetup& setup) {
  ControlOptions options{.rank = setup.options.rank,
                         .world_size = ranks_of(prepared.plan),
                         .master = setup.options.master,
                         .listener = setup.listener,
                         .token = setup.token,
                         .spans_hosts = setup.spans_hosts,
                         .name_may_be_late = setup.name_may_be_late,
                         .rendezvous_timeout = rendezvous_timeout(prepared.job),
                         .heartbeat_timeout = heartbeat_timeout(prepared.job),
                         .stall_timeout = stall_timeout(prepared.job),
                         .requests = setup.requests,
                         .abandon = setup.abandon};
  if (options.rank < 0 || options.rank >= options.world_size) {
    throw InputError(fmt::format("there is no rank {}: the {} has ranks 0 to {}.", options.rank,
                                 prepared.plan.tables().servers() > 0 ? "job" : "mesh",
                                 options.world_size - 1));
  }
  if (options.master.empty()) options.master = prepared.job.cluster().master();
  if (prepared.job.cluster().has_nic()) address_of_interface(prepared.job.cluster().nic());
  if (options.world_size > 1) options.fingerprint = fingerprint(prepared, !setup.same_files);
  if (!setup.launch.empty()) options.fingerprint["launcher's run id"] = setup.launch;
  // A slow source is worth waiting for if the step's end brings a checkpoint.
  if (prepared.plan.has_optimizer()) options.input_patience = options.heartbeat_timeout;
  options.on_report = [](const std::string& report) {
    std::fputs(fmt::format("sortie: {}\n", report).c_str(), stderr);
  };
  return options;
}

}  // namespace sortie
