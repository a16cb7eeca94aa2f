#include "graph/builder.h"

#include <fmt/core.h>

#include "graph/passes/add_tables.h"
#include "graph/passes/delays.h"
#include "graph/passes/loops/loops.h"
#include "graph/passes/plan_passes.h"
#include "graph/passes/program_passes.h"
#include "graph/passes/sequences.h"
#include "graph/passes/sparse_tables.h"
#include "graph/verifier/verifier.h"

namespace sortie {
namespace {

constexpr int kMostTasks = 1 << 15;

struct Analysis {
  ir::Program program;
  std::vector<LoopTasks> loops;
};

Analysis analyze(const Job& job, const OpRegistry& registry, const SourceMap& map) {
  if (const int tasks = job.program().task_size(); tasks > kMostTasks) {
    map.fail(fmt::format("program.task[{}]", kMostTasks),
             fmt::format("the program has {} tasks, and the most is {}. Put more ops in each task.",
                         tasks, kMostTasks));
  }
  ir::Program program = read_program(job.program(), registry, map);
  cut_delayed_edges(program, map);
  std::vector<LoopTasks> loops = find_loops(program, job, map);
  sort_tasks(program, map);
  infer_types(program, map);
  resolve_losses(program, map);
  trace_sequences(program, job.program(), !job.has_optimizer(), map);
  return {std::move(program), std::move(loops)};
}

// Takes the program by value, as training and validation each lower their own.
void add_graph(plan::Plan& plan, ir::Program program, const Settings& settings, bool training,
               const SourceMap& map) {
  split_over_mp(program, settings, training, map);
  if (plan.graphs().empty()) declare_program(plan, program, settings);
  ir::Nodes nodes{.forward = group_tasks(program)};
  if (training) {
    nodes.backward = differentiate(program, nodes.forward, settings, map);
    if (settings.recompute) recompute(program, nodes.backward);
    if (settings.schedule.splits_backward) split_backward(program, nodes.backward);
    nodes.counting = count_ahead(program, nodes.backward, map);
  }
  order_graph(plan, derive_graph(plan, program, nodes, training, map), settings, map);
  plan_memory(plan);
}

}  // namespace

void check_program(const Job& job, const SourceMap& map, const Operators& operators) {
  read_settings(job, map);
  analyze(job, OpRegistry(operators), map);
}

plan::Plan build_plan(const Job& job, const SourceMap& map, const Operators& operators) {
  plan::Plan plan;
  Settings settings = read_settings(job, map);
  declare_tables(plan, job, map);
  const OpRegistry registry(operators);
  auto [program, loops] = analyze(job, registry, map);
  if (job.has_optimizer()) {
    *plan.mutable_optimizer() = complete_optimizer(job, map);
    apply_groups(program, plan.optimizer(), map);
    program.fetches.clear();
  }
  if (job.has_generation()) {
    add_decoding_loop(plan, std::move(program), job.generation(), settings, map);
  } else if (!loops.empty()) {
    add_phases(plan, std::move(program), std::move(loops), settings, map);
  } else {
    derive_rates(program, settings, map);
    check_delayed_cargo(program, map);
    place_tasks(program, settings, map);
    add_graph(plan, program, settings, job.has_optimizer(), map);
    if (job.has_validation()) add_graph(plan, program, settings, false, map);
  }
  find_holders(plan);
  mark_sparse_tables(plan, job.program(), map);
  plan_row_tables(plan);
  lay_out_parameters(plan);
  if (plan.has_tables()) add_tables(plan, map);
  write_update(plan);
  open_windows(plan);
  size_rings(plan);
  verify_plan(plan);
  return plan;
}

}  // namespace sortie
