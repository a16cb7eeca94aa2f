// The schedules that have a name, and what their files share.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/schedules/schedule.h"

namespace sortie {

struct NamedSchedule {
  enum Layout : uint8_t {
    kAny,         // the rule orders any chunks; its own are in a V if there are two to a stage
    kRoundRobin,  // 0, 1, 2, 0, 1, 2
    kV,           // 0, 1, 2, 2, 1, 0
  };
  std::string_view name;
  StageActions (*rule)(const Pipeline&);  // null for auto, which searches
  bool splits_backward = false;
  Layout layout = kAny;
  int usual_chunks = 1;  // per stage
  bool takes_other_chunks = false;

  std::vector<int> lay_out(int stages, int chunks_per_stage) const;  // the stage of each chunk
};

std::span<const NamedSchedule> named_schedules();
const NamedSchedule* find_schedule(std::string_view name);  // null if there is none
std::vector<std::string> schedule_names();

// The choice's own name, or that of the schedule which actions_for() takes instead, because the
// pipeline visits the stages in an order that the choice does not have.
std::string followed_schedule(const ScheduleChoice& choice, const Pipeline& pipeline);

// Each stage's actions, sorted by the tick at which they would start if every chunk had a device of
// its own. If ticks grow along the data's path, the result cannot deadlock.
StageActions actions_by_tick(const Pipeline& pipeline, bool split,
                             const std::function<int64_t(const Action&)>& tick);

StageActions gpipe(const Pipeline& pipeline);
StageActions one_forward_one_backward(const Pipeline& pipeline);
StageActions interleaved(const Pipeline& pipeline);
StageActions zero_bubble_h1(const Pipeline& pipeline);
StageActions zero_bubble_h2(const Pipeline& pipeline);
StageActions zero_bubble_v(const Pipeline& pipeline);

// The least makespan that a bounded search finds, then the least bubble, with no stage holding over
// `max_in_flight` micro-batches. Never worse than a named schedule that fits these chunks and that
// limit.
StageActions search_schedule(const Pipeline& pipeline, int max_in_flight);

}  // namespace sortie
