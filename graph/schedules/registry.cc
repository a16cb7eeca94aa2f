#include <algorithm>
#include <array>

#include "graph/schedules/rules.h"

namespace sortie {
namespace {

constexpr std::array kSchedules{
    NamedSchedule{"gpipe", gpipe},
    NamedSchedule{"1f1b", one_forward_one_backward},
    NamedSchedule{"zb-h1", zero_bubble_h1, true},
    NamedSchedule{"zb-h2", zero_bubble_h2, true},
};

}  // namespace

const NamedSchedule* find_schedule(std::string_view name) {
  for (const NamedSchedule& schedule : kSchedules) {
    if (schedule.name == name) return &schedule;
  }
  return nullptr;
}

std::vector<std::string> schedule_names() {
  std::vector<std::string> names(kSchedules.size());
  std::ranges::transform(kSchedules, names.begin(), &NamedSchedule::name);
  return names;
}

StageActions actions_by_tick(const Pipeline& pipeline, bool split,
                             const std::function<int64_t(const Action&)>& tick) {
  StageActions stages(pipeline.stages);
  for (int chunk = 0; chunk < pipeline.chunks(); ++chunk) {
    for (int micro_batch = 0; micro_batch < pipeline.micro_batches; ++micro_batch) {
      std::vector<Action>& actions = stages[pipeline.stage_of_chunk[chunk]];
      actions.push_back({chunk, Action::kForward, micro_batch});
      actions.push_back({chunk, split ? Action::kInput : Action::kBackward, micro_batch});
      if (split) actions.push_back({chunk, Action::kWeight, micro_batch});
    }
  }
  for (std::vector<Action>& actions : stages) std::ranges::stable_sort(actions, {}, tick);
  return stages;
}

StageActions actions_for(const ScheduleChoice& choice, const Pipeline& pipeline) {
  return find_schedule(choice.name)->rule(pipeline);
}

}  // namespace sortie
