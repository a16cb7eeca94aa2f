// Starts a job's ranks on this host, as carriers.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "carrier/job/prepare.h"
#include "launch/request.h"
#include "launch/supervisor.h"

namespace sortie {

inline constexpr int kMostLocalRanks = 1024;

// Throws InputError if the job has more ranks than one host should start.
void check_local_ranks(const PreparedJob& prepared);

// Runs `PROGRAM... carrier JOB --rank R FLAGS...` for each of the ranks. `job` is what the request
// reads as. Without a `program`, it is this binary. Throws as supervise() does.
void supervise_carriers(LocalRanks ranks, const Job& job, RunRequest request, SignalWatch& signals,
                        const std::vector<std::string>& program = {});

// Runs all ranks of a job, which is what the request reads as. Throws as supervise() does.
using Launcher = std::function<void(const PreparedJob&, const RunRequest&, SignalWatch&)>;

Launcher process_launcher(std::vector<std::string> program = {});

}  // namespace sortie
