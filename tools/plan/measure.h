#pragma once

#include "graph/planner/search.h"
#include "launch/launcher.h"

namespace sortie {

// Runs a few steps of the job on this host, at several sizes of micro-batch and on up to `ranks`
// ranks, and reads their timers. A host's speed drifts, so the trials take turns for some rounds,
// and each cost is its median.
timing::Costs measure_costs(const JobSource& source, const JobOutline& outline,
                            const SearchRequest& request, const Operators& operators,
                            const Launcher& launcher, int rounds);

}  // namespace sortie
