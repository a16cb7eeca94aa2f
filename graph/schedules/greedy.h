// List scheduling, which gives "auto" its candidates: a free stage picks among what has arrived.
#pragma once

#include <vector>

#include "graph/schedules/schedule.h"

namespace sortie {

struct GreedyPolicy {
  // How far a chunk's F may run ahead of its I, in percent of what would keep the slowest stage
  // busy while a micro-batch goes to the last chunk and back.
  int window_percent = 100;
  bool forward_first = false;  // when an F and an I have both arrived
  // How much of a W may stick out of the gap that it fills. Only at 100 may it delay the last I.
  int overrun_percent = 0;
};

std::vector<GreedyPolicy> greedy_policies();  // the most promising first

// Never deadlocks, and keeps to any limit from 1.
StageActions greedy_schedule(const Pipeline& pipeline, int max_in_flight,
                             const GreedyPolicy& policy);

}  // namespace sortie
