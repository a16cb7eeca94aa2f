// Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters" (2021).
#include <algorithm>

#include "graph/schedules/rules.h"

namespace sortie {

// 1F1B over several chunks to a stage, which shortens the bubble by their number. Micro-batches
// travel in groups, and a stage takes a whole group through one chunk before it turns to the next.
// A group smaller than the pipeline would leave stages idle, so a remainder is shared out.
StageActions interleaved(const Pipeline& pipeline) {
  const int laps = pipeline.chunks() / pipeline.stages;
  const int groups = std::max(1, pipeline.micro_batches / pipeline.stages);
  const auto first_of = [&](int64_t group) {
    return static_cast<int>((group * pipeline.micro_batches + groups - 1) / groups);
  };
  struct Visit {
    int lap;
    int micro_batch;
  };
  std::vector<Visit> visits;
  for (int group = 0; group < groups; ++group) {
    for (int lap = 0; lap < laps; ++lap) {
      for (int i = first_of(group); i < first_of(group + 1); ++i) visits.push_back({lap, i});
    }
  }

  const int largest_group = first_of(1);
  const int count = static_cast<int>(visits.size());
  StageActions stages(pipeline.stages);
  for (int stage = 0; stage < pipeline.stages; ++stage) {
    const int later_stages = pipeline.stages - 1 - stage;
    const int warm_up = laps == 1 ? later_stages : (laps - 1) * largest_group + 2 * later_stages;
    for (int i = 0; i < count + warm_up; ++i) {
      if (i < count) {
        stages[stage].push_back(
            {visits[i].lap * pipeline.stages + stage, Action::kForward, visits[i].micro_batch});
      }
      if (i < warm_up) continue;
      const Visit& back = visits[i - warm_up];
      stages[stage].push_back(
          {(laps - 1 - back.lap) * pipeline.stages + stage, Action::kBackward, back.micro_batch});
    }
  }
  return stages;
}

}  // namespace sortie
