// The passes around place_tasks.
#include <algorithm>

#include "graph/ops/loop_ops.h"
#include "graph/passes/build.h"

namespace sortie {
namespace {

// How often a body is taken to run, at most, when tasks are balanced.
constexpr int64_t kMostExpectedIterations = 64;

void fire_bodies(Build& build, int64_t most) {
  for (const ir::Loop& loop : build.program.loops) {
    const auto firings =
        static_cast<int>(*build.settings.micro_batches * std::min(loop.max_iterations, most));
    for (const int id : loop.body) build.program.tasks[id].firings = firings;
    build.program.tasks[loop.end].firings = firings;
  }
}

}  // namespace

void weigh_loops(Build& build) {
  fire_bodies(build, kMostExpectedIterations);
}

// A stage that only started or ended a loop would make each iteration a round longer.
void place_loop_ends(Build& build) {
  ir::Program& program = build.program;
  fire_bodies(build, 1);
  for (const ir::Loop& loop : program.loops) {
    std::vector<int> stages;
    for (const int id : program.order) {
      if (std::ranges::count(loop.body, id) > 0) stages.push_back(program.tasks[id].stage);
    }
    ir::Task& end = program.tasks[loop.end];
    const bool computes = std::ranges::any_of(end.ops, [](const ir::Op& op) {
      return op.definition != &next_op() && op.definition != &until_op();
    });
    if (!computes && !stages.empty()) end.stage = stages.back();
    ir::Task& start = program.tasks[loop.start];
    if (!start.pin) start.stage = stages.empty() ? end.stage : stages.front();
  }
  std::ranges::sort(program.loops, {}, [&](const ir::Loop& loop) {
    return std::ranges::find(program.order, loop.start) - program.order.begin();
  });
}

}  // namespace sortie
