#pragma once

#include <memory>

#include "carrier/control/control.h"
#include "runtime/exec/rank_state.h"
#include "runtime/exec/worker.h"
#include "sortie/job.pb.h"

namespace sortie {

// Times some of a rank's steps in full, and sends what it saw to rank 0. In the other steps it
// reads no clock.
class StepTimer {
 public:
  virtual ~StepTimer() = default;

  // Wraps the worker of the job's own graph. The timer must outlive the result.
  virtual std::unique_ptr<Worker> watch(std::unique_ptr<Worker> worker) = 0;

  // Around each round of that graph, once the rank's state has the round.
  virtual void begin_step() = 0;
  virtual void end_step() = 0;
  // Sends what it still holds.
  virtual void finish() = 0;
};

// `on_gpus`: whether any rank of the job has one. `threads`: the most that any has. Null for a job
// that cannot be timed.
std::unique_ptr<StepTimer> make_step_timer(const Job& job, RankState& rank, Control& control,
                                           bool on_gpus, int threads);

}  // namespace sortie
