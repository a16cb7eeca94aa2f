#pragma once

#include <vector>

#include "sortie/timings.pb.h"

namespace sortie {

// What costs a step much time, the costliest first. docs/tuning.md lists the rules.
std::vector<timing::Timings::Finding> diagnose(const timing::Timings& timings);

}  // namespace sortie
