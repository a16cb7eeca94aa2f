// A schedule is the order in which each stage wants to work. A new one is a file in this folder
// and a line in registry.cc.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace sortie {

// A chunk is a virtual stage: one visit of a micro-batch to a stage. Data flows from lower chunks
// to higher ones.
struct Pipeline {
  int stages = 1;
  std::vector<int> stage_of_chunk;
  int micro_batches = 1;

  int chunks() const { return static_cast<int>(stage_of_chunk.size()); }
};

struct Action {
  int chunk = 0;
  bool backward = false;
  int micro_batch = 0;
};

using StageActions = std::vector<std::vector<Action>>;
using ScheduleRule = StageActions (*)(const Pipeline&);

ScheduleRule find_schedule(const std::string& name);  // null if there is none
std::vector<std::string> schedule_names();

StageActions gpipe(const Pipeline& pipeline);
StageActions one_forward_one_backward(const Pipeline& pipeline);

// Each stage's actions, sorted by the tick at which they would start if every chunk had a device of
// its own. If ticks grow along the data's path, the result cannot deadlock.
StageActions actions_by_tick(const Pipeline& pipeline,
                             const std::function<int64_t(const Action&)>& tick);

}  // namespace sortie
