#pragma once

#include "graph/schedules/schedule.h"
#include "graph/schedules/simulator.h"
#include "sortie/plan.pb.h"

namespace sortie {

// The graph as a schedule sees it: its chunks, with their estimated costs.
Pipeline pipeline_of(const plan::Plan& plan, const plan::Graph& graph);

// The graph as the simulator sees it, with each stage's firings in the order of the schedule. If
// `in_order`, every node takes its micro-batches from first to last, whatever the schedule says.
Dataflow schedule_graph(const plan::Plan& plan, const plan::Graph& graph,
                        const ScheduleChoice& schedule, bool in_order);

}  // namespace sortie
