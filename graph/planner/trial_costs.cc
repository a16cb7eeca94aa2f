#include "graph/planner/trial_costs.h"

#include <algorithm>

namespace sortie {
namespace {

using timing::Costs;
using timing::Timings;

// Task times are means over the replicas, but any layout goes at the pace of its slowest rank. The
// difference is what the others wait for it in the reduction. In a pipeline, the bubble hides that.
double slowest_over_mean(const Timings& trial) {
  if (trial.shape().pp() > 1 || !trial.has_reduction() || tasks_ms(trial) <= 0) return 1;
  double mean_ms = 0;
  for (const Timings::Rank& rank : trial.ranks()) {
    mean_ms += rank.reduction_ms() / trial.ranks_size();
  }
  return 1 + std::max(0.0, mean_ms - trial.reduction().mean_ms()) / tasks_ms(trial);
}

}  // namespace

double tasks_ms(const Timings& trial) {
  double ms = 0;
  for (const Timings::Task& task : trial.tasks()) {
    ms += task.forward_ms() + task.input_gradient_ms() + task.weight_gradient_ms() +
          task.collectives_ms();
  }
  return ms;
}

void add_task_costs(const Timings& trial, double rows, Costs& costs) {
  const double scale = slowest_over_mean(trial) / trial.shape().micro_batches();
  for (const Timings::Task& timed : trial.tasks()) {
    const double backward_collectives = trial.shape().training() ? timed.collectives_ms() / 2 : 0;
    const double forward_collectives = timed.collectives_ms() - backward_collectives;
    Costs::Task& task = *costs.add_tasks();
    task.set_name(timed.name());
    task.set_rows(rows);
    task.set_mp(trial.shape().mp());
    task.set_forward_ms((timed.forward_ms() + forward_collectives) * scale);
    task.set_input_gradient_ms((timed.input_gradient_ms() + backward_collectives) * scale);
    task.set_weight_gradient_ms(timed.weight_gradient_ms() * scale);
  }
}

}  // namespace sortie
