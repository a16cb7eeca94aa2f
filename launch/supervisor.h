#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "carrier/control/socket.h"
#include "launch/process.h"
#include "launch/signal_watch.h"

namespace sortie {

// Those of a job's ranks that run on this host.
struct LocalRanks {
  int first = 0;
  int count = 1;
  std::string token;
  std::string master;
  Socket listener;  // for rank 0

  // Of a job that has no other host.
  static LocalRanks all(int count);
};

// Starts a process for each rank, passes on requests to stop or to report, and returns when all
// have succeeded. Otherwise ends them all, and throws Stopped, or an error that names the first
// failure. None outlives the call, or the calling thread.
void supervise(LocalRanks ranks, const std::function<ChildCommand(int rank)>& command_of,
               std::chrono::milliseconds heartbeat_timeout, SignalWatch& signals);

}  // namespace sortie
