#include "graph/schedules/rules.h"

namespace sortie {

// A micro-batch enters every second tick, walks down the chunks and at once back up. So chunk c of
// n warms up with n - c forwards, then alternates, and cools down with as many backwards.
StageActions one_forward_one_backward(const Pipeline& pipeline) {
  const int round_trip = 2 * pipeline.chunks() - 1;
  return actions_by_tick(pipeline, false, [&](const Action& action) {
    const bool backward = action.kind == Action::kBackward;
    return 2 * action.micro_batch + (backward ? round_trip - action.chunk : action.chunk);
  });
}

}  // namespace sortie
