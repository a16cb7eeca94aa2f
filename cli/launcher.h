#pragma once

#include <string>
#include <vector>

#include "carrier/prepare.h"
#include "cli/signal_watch.h"

namespace sortie {

// Throws InputError if the job has more ranks than one host should start.
void check_local_ranks(const PreparedJob& prepared);

// Runs `<this binary> carrier JOB --rank R --master ADDRESS FLAGS...` for each rank, and waits for
// them. `prepared` is what that file and those flags give. Throws as Supervisor::wait() does.
void launch(const PreparedJob& prepared, const std::string& job_path,
            const std::vector<std::string>& flags, SignalWatch& signals);

}  // namespace sortie
