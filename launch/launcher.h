#pragma once

#include <string>
#include <vector>

#include "carrier/control/socket.h"
#include "carrier/control/token.h"
#include "carrier/job/prepare.h"
#include "launch/signal_watch.h"

namespace sortie {

inline constexpr int kMostLocalRanks = 1024;

// Throws InputError if the job has more ranks than one host should start.
void check_local_ranks(const PreparedJob& prepared);

// Those of a job's ranks that run on this host.
struct LocalRanks {
  int first = 0;
  int count = 1;
  std::string job_path;
  std::vector<std::string> flags;
  std::string master;
  Socket listener;  // for rank 0
  std::string token;
  std::chrono::milliseconds heartbeat_timeout{};
  std::vector<std::string> program;  // the words before `carrier`; default: this binary
  // The job's, so that no rank heeds a variable that the launcher has overruled. May be empty.
  std::string updater;
};

// Runs `<this binary> carrier JOB --rank R --master ADDRESS FLAGS...` for each, and waits for them.
// Throws as Supervisor::wait() does.
void supervise(LocalRanks ranks, SignalWatch& signals);

// Supervises all ranks of a job. `prepared` is what that file and those flags give.
void launch(const PreparedJob& prepared, const std::string& job_path,
            const std::vector<std::string>& flags, SignalWatch& signals);
// The same, with ranks that `program` starts: see LocalRanks.
void launch_program(std::vector<std::string> program, const PreparedJob& prepared,
                    const std::string& job_path, const std::vector<std::string>& flags,
                    SignalWatch& signals);

// launch(), or another way to the same end: the emulator's ranks must be threads of one process.
using Launcher = decltype(&launch);

}  // namespace sortie
