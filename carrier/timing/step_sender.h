#pragma once

#include <cstdint>

#include "carrier/control/control.h"
#include "sortie/timings.pb.h"

namespace sortie {

// Takes a rank's timed steps to rank 0, in batches, as waking the threads on the way can cost more
// than a whole small step.
class StepSender {
 public:
  // With `promptly`, a failure loses fewer steps.
  StepSender(Control& control, int rank, int64_t timed_every, bool promptly);

  void add(timing::TimedStep step);
  void flush();

 private:
  void compare_clocks();

  Control& control_;
  timing::TimedSteps batch_;
  int64_t marks_ = 0;
  int64_t longest_hold_;
  int64_t flushed_at_;
  bool same_clock_;
};

}  // namespace sortie
