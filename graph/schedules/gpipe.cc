#include "graph/schedules/rules.h"

namespace sortie {

// All forwards, then all backwards: every micro-batch is in flight at once.
StageActions gpipe(const Pipeline& pipeline) {
  const int last_chunk = pipeline.chunks() - 1;
  const int forwards_end = pipeline.micro_batches + last_chunk;
  return actions_by_tick(pipeline, false, [&](const Action& action) {
    const bool backward = action.kind == Action::kBackward;
    return action.micro_batch +
           (backward ? forwards_end + last_chunk - action.chunk : action.chunk);
  });
}

}  // namespace sortie
