#include <algorithm>
#include <array>

#include "graph/schedules/schedule.h"

namespace sortie {
namespace {

struct NamedSchedule {
  std::string_view name;
  ScheduleRule rule;
};

constexpr std::array kSchedules{
    NamedSchedule{"gpipe", gpipe},
    NamedSchedule{"1f1b", one_forward_one_backward},
};

}  // namespace

ScheduleRule find_schedule(const std::string& name) {
  for (const NamedSchedule& schedule : kSchedules) {
    if (schedule.name == name) return schedule.rule;
  }
  return nullptr;
}

std::vector<std::string> schedule_names() {
  std::vector<std::string> names(kSchedules.size());
  std::ranges::transform(kSchedules, names.begin(), &NamedSchedule::name);
  return names;
}

StageActions actions_by_tick(const Pipeline& pipeline,
                             const std::function<int64_t(const Action&)>& tick) {
  StageActions stages(pipeline.stages);
  for (int chunk = 0; chunk < pipeline.chunks(); ++chunk) {
    for (int micro_batch = 0; micro_batch < pipeline.micro_batches; ++micro_batch) {
      for (const bool backward : {false, true}) {
        stages[pipeline.stage_of_chunk[chunk]].push_back({chunk, backward, micro_batch});
      }
    }
  }
  for (std::vector<Action>& actions : stages) std::ranges::stable_sort(actions, {}, tick);
  return stages;
}

}  // namespace sortie
