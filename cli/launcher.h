#pragma once

#include <string>
#include <vector>

#include "carrier/prepare.h"
#include "cli/signal_watch.h"

namespace sortie {

// A secret for one job.
std::string fresh_token();

// Throws InputError if the job has more ranks than one host should start.
void check_local_ranks(const PreparedJob& prepared);

// Runs `<this binary> carrier JOB --rank R --master ADDRESS FLAGS...` for each rank, and waits for
// them. `prepared` is what that file and those flags give. Throws as Supervisor::wait() does.
void launch(const PreparedJob& prepared, const std::string& job_path,
            const std::vector<std::string>& flags, SignalWatch& signals);

// launch(), or another way to the same end: the emulator's ranks must be threads of one process.
using Launcher = decltype(&launch);

}  // namespace sortie
