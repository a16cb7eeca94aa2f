#pragma once

#include <memory>

#include "runtime/exec/rank_state.h"
#include "runtime/exec/worker.h"

namespace sortie {

// The Worker that really computes and transfers. `rank` must outlive it.
std::unique_ptr<Worker> make_graph_worker(RankState& rank, int graph);

}  // namespace sortie
