#pragma once

#include "carrier/job/prepare.h"
#include "launch/request.h"
#include "launch/signal_watch.h"

namespace sortie {

// Throws InputError if the ranks cannot be shared out among the hosts.
void check_hosts(const Cluster& cluster, int ranks);

// Runs the job's ranks on its cluster.hosts, through ssh, and brings their results to --out.
// It is a Launcher.
void launch_on_hosts(const PreparedJob& prepared, const RunRequest& request, SignalWatch& signals);

}  // namespace sortie
