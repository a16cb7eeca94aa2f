// Plays a schedule's actions in integer time. It knows costs only, and no task graph.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/schedules/schedule.h"

namespace sortie {

struct Playback {
  struct Interval {
    int64_t start = 0;
    int64_t end = 0;
  };
  struct Wait {
    int stage = 0;
    int position = 0;  // in the stage's actions
    Action needs;      // an I may be written as a B
  };

  std::vector<std::vector<Interval>> times;  // by stage and position
  int64_t makespan = 0;
  int64_t longest_span = 0;  // from a stage's first start to its last end
  double bubble = 0;         // 1 - the mean work of a stage / longest_span
  std::vector<Wait> cycle;   // each waits for the next one's stage; the rest is then incomplete
};

// Each stage keeps to its order, and starts an action once it is free and the input has arrived. A
// link delays what crosses it, and occupies neither end.
Playback play(const Pipeline& pipeline, const StageActions& actions);

// For each stage, the most micro-batches that it holds from their F until their W. One that is held
// in one of a stage's two chunks counts a half.
std::vector<double> peak_in_flight(const Pipeline& pipeline, const StageActions& actions);

int64_t duration_of(const Action& action, const Pipeline& pipeline);
char letter_of(Action::Kind kind);
std::string name_of(const Action& action);  // "2F0": chunk, kind and micro-batch

}  // namespace sortie
