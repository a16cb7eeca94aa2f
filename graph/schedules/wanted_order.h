#pragma once

#include "graph/schedules/schedule.h"
#include "graph/schedules/simulator.h"
#include "sortie/plan.pb.h"

namespace sortie {

// The graph as the simulator sees it, with each stage's firings in the order of the schedule.
Dataflow schedule_graph(const plan::Plan& plan, const plan::Graph& graph,
                        const ScheduleChoice& schedule);

}  // namespace sortie
