#include "graph/planner/median_costs.h"

#include <gtest/gtest.h>

#include <vector>

namespace sortie {
namespace {

using timing::Costs;

void add_task(Costs& costs, double rows, double forward_ms) {
  Costs::Task& task = *costs.add_tasks();
  task.set_name("head");
  task.set_rows(rows);
  task.set_forward_ms(forward_ms);
}

TEST(MedianCosts, OneSlowRoundIsOutvotedAndAMissingFigureIsNoZero) {
  std::vector<Costs> rounds(3);
  add_task(rounds[0], 1, 90);
  add_task(rounds[1], 1, 10);
  add_task(rounds[2], 1, 11);
  add_task(rounds[1], 4, 40);
  add_task(rounds[2], 4, 44);
  rounds[0].mutable_link()->set_latency_ms(2);

  const Costs costs = median_costs(rounds);
  ASSERT_EQ(costs.tasks_size(), 2);
  EXPECT_EQ(costs.tasks(0).forward_ms(), 11);
  EXPECT_EQ(costs.tasks(1).forward_ms(), 42);
  EXPECT_EQ(costs.link().latency_ms(), 2);
  EXPECT_FALSE(costs.has_all_reduce());
}

}  // namespace
}  // namespace sortie
