#pragma once

#include "graph/planner/cost_model.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Plays the Plan's own order, with its edges and buffers, at the given costs.
double predict_step_ms(const plan::Plan& plan, const CostModel& costs);

}  // namespace sortie
