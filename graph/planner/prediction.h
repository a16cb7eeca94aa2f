#pragma once

#include <cstdint>

#include "graph/planner/cost_model.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Plays the Plan's own order, with its edges and buffers, at the given costs.
double predict_step_ms(const plan::Plan& plan, const CostModel& costs);

// Of the rank that needs most.
int64_t predict_bytes(const plan::Plan& plan);

}  // namespace sortie
