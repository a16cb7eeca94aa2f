#include "carrier/session/setup.h"

#include <algorithm>
#include <cstdio>

#include "carrier/control/network.h"

namespace sortie {
namespace {

std::chrono::milliseconds from_seconds(double seconds) {
  using std::chrono::milliseconds;
  return std::max(milliseconds(1),
                  std::chrono::round<milliseconds>(std::chrono::duration<double>(seconds)));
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

std::chrono::milliseconds stall_timeout(const Job& job) {
  return job.has_stall_timeout() ? from_seconds(job.stall_timeout())
                                 : ControlOptions().stall_timeout;
}

ControlOptions control_options(const Job& job, int ranks, const CarrierSetup& setup) {
  if (job.cluster().has_nic()) address_of_interface(job.cluster().nic());
  ControlOptions options{
      .rank = setup.options.rank,
      .world_size = ranks,
      .master = setup.options.master.empty() ? job.cluster().master() : setup.options.master,
      .listener = setup.listener,
      .token = setup.token,
      .spans_hosts = setup.spans_hosts,
      .name_may_be_late = setup.name_may_be_late,
      .fingerprint = {{"version", SORTIE_VERSION}},
      .rendezvous_timeout = rendezvous_timeout(job),
      .heartbeat_timeout = heartbeat_timeout(job),
      .stall_timeout = stall_timeout(job),
      .requests = setup.requests,
      .on_report =
          [](const std::string& report) {
            std::fputs(("sortie: " + report + '\n').c_str(), stderr);
          },
      .abandon = setup.abandon};
  if (!setup.launch.empty()) options.fingerprint["launcher's run id"] = setup.launch;
  return options;
}

}  // namespace sortie
