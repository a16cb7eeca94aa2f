#include "graph/planner/trial_costs.h"

#include <gtest/gtest.h>

namespace sortie {
namespace {

using timing::Costs;
using timing::Timings;

// Two replicas compute two micro-batches in 80 and 120 ms, and then reduce for 5 ms.
Timings uneven_replicas() {
  Timings trial;
  trial.mutable_shape()->set_pp(1);
  trial.mutable_shape()->set_mp(1);
  trial.mutable_shape()->set_training(true);
  trial.mutable_shape()->set_micro_batches(2);
  trial.add_ranks()->set_reduction_ms(45);
  trial.add_ranks()->set_reduction_ms(5);
  trial.mutable_reduction()->set_mean_ms(5);
  Timings::Task& task = *trial.add_tasks();
  task.set_forward_ms(20);
  task.set_input_gradient_ms(30);
  task.set_weight_gradient_ms(40);
  task.set_collectives_ms(10);
  return trial;
}

TEST(TrialCosts, TasksCostWhatTheSlowestReplicaTook) {
  Costs costs;
  add_task_costs(uneven_replicas(), 4, costs);
  ASSERT_EQ(costs.tasks_size(), 1);
  EXPECT_DOUBLE_EQ(costs.tasks(0).forward_ms(), 15);
  EXPECT_DOUBLE_EQ(costs.tasks(0).input_gradient_ms(), 21);
  EXPECT_DOUBLE_EQ(costs.tasks(0).weight_gradient_ms(), 24);
}

TEST(TrialCosts, APipelinesWaitsAreNotChargedToItsTasks) {
  Timings trial = uneven_replicas();
  trial.mutable_shape()->set_pp(2);
  Costs costs;
  add_task_costs(trial, 4, costs);
  EXPECT_DOUBLE_EQ(costs.tasks(0).weight_gradient_ms(), 20);
}

}  // namespace
}  // namespace sortie
