// The schedules that have a name, and what their files share.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/schedules/schedule.h"

namespace sortie {

struct NamedSchedule {
  std::string_view name;
  StageActions (*rule)(const Pipeline&);
  bool splits_backward = false;
};

const NamedSchedule* find_schedule(std::string_view name);  // null if there is none
std::vector<std::string> schedule_names();

// Each stage's actions, sorted by the tick at which they would start if every chunk had a device of
// its own. If ticks grow along the data's path, the result cannot deadlock.
StageActions actions_by_tick(const Pipeline& pipeline, bool split,
                             const std::function<int64_t(const Action&)>& tick);

StageActions gpipe(const Pipeline& pipeline);
StageActions one_forward_one_backward(const Pipeline& pipeline);
StageActions zero_bubble_h1(const Pipeline& pipeline);
StageActions zero_bubble_h2(const Pipeline& pipeline);

}  // namespace sortie
