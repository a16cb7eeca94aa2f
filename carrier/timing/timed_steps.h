#pragma once

#include <cstdint>

#include "sortie/plan.pb.h"
#include "sortie/timings.pb.h"

namespace sortie {

inline constexpr int64_t kMostTraceEvents = 200'000;

// Not a job with loops, whose steps have no bound on their marks.
bool can_time(const plan::Plan& plan);

// What an instruction's time counts as, apart from its waits for a ring.
timing::TimedStep::Kind kind_of(const plan::Graph& graph, const plan::Instruction& instruction);

// Room for the marks of one step on a rank of `stage`.
int64_t most_marks(const plan::Plan& plan, int stage);

// Chooses the steps that are timed: the first few, and then as many as cost next to nothing. It
// reads no clock, so all ranks choose the same.
class TimingCadence {
 public:
  TimingCadence(const Job& job, const plan::Plan& plan, bool on_gpus, int threads);

  // `count` is 1 for the first step of this run.
  bool times(int64_t count) const { return count <= first_ || count % every_ == 0; }
  int64_t every() const { return every_; }

 private:
  int64_t first_;
  int64_t every_;
};

}  // namespace sortie
