// ZB-V of Qi et al., "Zero Bubble Pipeline Parallelism" (2024).
#include <algorithm>
#include <array>
#include <initializer_list>

#include "graph/schedules/rules.h"

namespace sortie {
namespace {

// A stage has one chunk on the way down the V and one on the way up.
enum Step : uint8_t { kDownF, kDownI, kDownW, kUpF, kUpI, kUpW };

std::vector<Action> actions_of(int stage, const Pipeline& pipeline) {
  constexpr std::array kKinds{Action::kForward, Action::kInput, Action::kWeight};
  std::vector<Action> actions;
  std::array<int, 2 * kKinds.size()> next{};
  const auto repeat = [&](int times, std::initializer_list<Step> steps) {
    for (int i = 0; i < times; ++i) {
      for (const Step step : steps) {
        if (next.at(step) == pipeline.micro_batches) continue;
        const int chunk = step < kUpF ? stage : pipeline.chunks() - 1 - stage;
        actions.push_back({chunk, kKinds.at(step % kKinds.size()), next.at(step)++});
      }
    }
  };
  // With fewer micro-batches than fill the V, the steps of the missing ones are left out.
  const int full = std::max(pipeline.micro_batches, 2 * pipeline.stages - 1);
  const int below = pipeline.stages - stage;
  repeat(2 * below - 1, {kDownF});
  repeat(stage, {kUpF, kDownF});
  repeat(below, {kUpF, kUpI, kUpW});
  repeat(full - pipeline.stages, {kDownF, kDownI, kDownW, kUpF, kUpI, kUpW});
  repeat(stage, {kDownI, kUpI});
  repeat(below, {kDownI, kDownW});
  repeat(stage, {kUpW});
  repeat(stage, {kDownW});
  return actions;
}

}  // namespace

// The first stage also has the last chunk, so backward reaches it soon. That gives no bubble, if F,
// I and W take equally long, in the memory of 1F1B.
StageActions zero_bubble_v(const Pipeline& pipeline) {
  StageActions stages(pipeline.stages);
  for (int stage = 0; stage < pipeline.stages; ++stage) stages[stage] = actions_of(stage, pipeline);
  return stages;
}

}  // namespace sortie
