// Fits a schedule to the chunks that a job really has.
#include "graph/schedules/schedule.h"

#include <algorithm>
#include <optional>

#include "graph/schedules/rules.h"

namespace sortie {
namespace {

constexpr int kAbsent = -1;

// For each of the choice's chunks, the pipeline's chunk that takes its place. Nothing if the
// pipeline visits the stages in another order.
std::optional<std::vector<int>> match_chunks(const ScheduleChoice& choice,
                                             const Pipeline& pipeline) {
  std::vector<int> matches;
  int next = 0;
  for (const int stage : choice.stage_of_chunk) {
    const bool present = next < pipeline.chunks() && pipeline.stage_of_chunk[next] == stage;
    matches.push_back(present ? next++ : kAbsent);
  }
  if (next < pipeline.chunks()) return std::nullopt;
  return matches;
}

// Leaving out a chunk only takes waits away.
StageActions on_matching_chunks(StageActions stages, const std::vector<int>& matches) {
  for (std::vector<Action>& actions : stages) {
    for (Action& action : actions) action.chunk = matches[action.chunk];
    std::erase_if(actions, [](const Action& action) { return action.chunk == kAbsent; });
  }
  return stages;
}

}  // namespace

StageActions actions_by_tick(const Pipeline& pipeline, bool split,
                             const std::function<int64_t(const Action&)>& tick) {
  StageActions stages(pipeline.stages);
  for (int chunk = 0; chunk < pipeline.chunks(); ++chunk) {
    std::vector<Action>& actions = stages[pipeline.stage_of_chunk[chunk]];
    for (int micro_batch = 0; micro_batch < pipeline.micro_batches; ++micro_batch) {
      actions.push_back({chunk, Action::kForward, micro_batch});
      actions.push_back({chunk, split ? Action::kInput : Action::kBackward, micro_batch});
      if (split) actions.push_back({chunk, Action::kWeight, micro_batch});
    }
  }
  for (std::vector<Action>& actions : stages) std::ranges::stable_sort(actions, {}, tick);
  return stages;
}

std::string followed_schedule(const ScheduleChoice& choice, const Pipeline& pipeline) {
  const NamedSchedule* const named = find_schedule(choice.name);
  if ((named != nullptr && named->layout == NamedSchedule::kAny) ||
      match_chunks(choice, pipeline)) {
    return choice.name;
  }
  return choice.splits_backward ? "zb-h1" : "1f1b";
}

StageActions actions_for(const ScheduleChoice& choice, const Pipeline& pipeline) {
  const NamedSchedule* const named = find_schedule(followed_schedule(choice, pipeline));
  if (named != nullptr && named->rule == nullptr) {
    return search_schedule(pipeline, choice.max_in_flight);
  }
  if (named != nullptr && named->layout == NamedSchedule::kAny) return named->rule(pipeline);
  return on_matching_chunks(named != nullptr ? named->rule({pipeline.stages, choice.stage_of_chunk,
                                                            pipeline.micro_batches})
                                             : choice.written,
                            match_chunks(choice, pipeline).value());
}

}  // namespace sortie
