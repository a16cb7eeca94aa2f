#pragma once

#include <string>

#include "cli/job_flags.h"
#include "graph/planner/search.h"

namespace sortie {

// The flags that give `job` that layout, whatever it says itself.
FlagValues flags_for(const JobLayout& layout, const Job& job);

}  // namespace sortie
