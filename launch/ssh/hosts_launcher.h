#pragma once

#include <string>
#include <vector>

#include "carrier/job/prepare.h"
#include "launch/invocation.h"
#include "launch/signal_watch.h"

namespace sortie {

// Throws InputError if the ranks cannot be shared out among the hosts.
void check_hosts(const Cluster& cluster, int ranks);

// Runs the job's ranks on its cluster.hosts, through ssh, and brings their results to --out.
// `flags` are for the carriers, without --out and those of the job. Throws as launch() does.
void launch_on_hosts(const PreparedJob& prepared, const Invocation& asked,
                     const std::vector<std::string>& flags, SignalWatch& signals);

}  // namespace sortie
