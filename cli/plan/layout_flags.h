#pragma once

#include <string>

#include "cli/job_flags.h"
#include "graph/planner/search.h"

namespace sortie {

// The flags that give `job` that layout, whatever it says itself.
FlagValues flags_for(const JobLayout& layout, const Job& job);

// In the order of the help.
std::vector<std::string> arguments_of(const FlagValues& flags);

}  // namespace sortie
