#pragma once

#include <span>

#include "sortie/timings.pb.h"

namespace sortie {

// Each figure's median, over those rounds of measuring that have it.
timing::Costs median_costs(std::span<const timing::Costs> rounds);

}  // namespace sortie
