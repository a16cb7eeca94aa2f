// The two handcrafted schedules of Qi et al., "Zero Bubble Pipeline Parallelism" (2024).
#include "graph/schedules/rules.h"

namespace sortie {
namespace {

// Every chunk warms up with `step` more forwards than the next, and then repeats I, W, F. Its W
// lags by `step` more micro-batches than that of the chunk before, so all hold equally many.
StageActions staggered(const Pipeline& pipeline, int64_t step) {
  constexpr int64_t kPeriod = 3;
  const int last = pipeline.chunks() - 1;
  return actions_by_tick(pipeline, true, [&](const Action& action) -> int64_t {
    const int64_t forward = kPeriod * action.micro_batch + action.chunk;
    if (action.kind == Action::kForward) return forward;
    if (action.kind == Action::kInput) return forward + kPeriod * step * (last - action.chunk) + 1;
    return forward + kPeriod * step * last + 2;
  });
}

}  // namespace

// Holds as many micro-batches as the first stage of 1F1B, and has a third of its bubble.
StageActions zero_bubble_h1(const Pipeline& pipeline) {
  return staggered(pipeline, 1);
}

// Holds nearly twice as many, and has no bubble if F, I and W take equally long.
StageActions zero_bubble_h2(const Pipeline& pipeline) {
  return staggered(pipeline, 2);
}

}  // namespace sortie
