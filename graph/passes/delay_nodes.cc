#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/text.h"
#include "graph/passes/delays.h"
#include "graph/passes/graph_writer.h"
#include "graph/passes/rings.h"
#include "proto/bytes.h"

namespace sortie {
namespace {

using plan::DelayLine;
using plan::Instruction;

// Edges that carry one tensor with one delay share a line.
int line_of(plan::Plan& plan, const ir::Program& program, const ir::Delay& delay,
            const ir::Delay::Cargo& cargo) {
  const ir::Value& value = program.values[cargo.delivered];
  for (int index = 0; index < plan.delay_lines_size(); ++index) {
    if (plan.delay_lines(index).name() == value.name) return index;
  }
  const ir::Task& from = program.tasks[delay.from];
  const bool by_row = has_rows(value.type.shape) && !value.variable_rows;
  DelayLine& line = *plan.add_delay_lines();
  line.set_name(value.name);
  line.set_from(delay.from);
  line.set_steps(delay.steps);
  line.set_kind(cargo.per_step ? DelayLine::BY_STEP
                : by_row       ? DelayLine::BY_ROW
                               : DelayLine::BY_MICRO_BATCH);
  line.set_stage(from.stage);
  line.set_dtype(element_type_of(value.type.dtype));
  line.mutable_shape()->Assign(value.type.shape.begin(), value.type.shape.end());
  line.set_tokens(from.firings / from.amplification.send_down_per_steps);
  return plan.delay_lines_size() - 1;
}

// Which replica gets a row depends on the size of the batch, so each holds the rows of all.
void share_row_count(plan::Plan& plan, GraphWriter& writer, int node, Instruction& hold) {
  const DelayLine& line = plan.delay_lines(hold.index());
  if (line.kind() != DelayLine::BY_ROW) return;
  // Not the replicas' usual ring, on which a W that runs early may start a bucket at any time.
  const std::optional<int> ring =
      group_ring(plan, group::kReplicas, {line.stage()}, "delayed rows");
  if (!ring) return;
  const int64_t bytes = replicas_of(plan) * most_bytes(plan, writer.graph().values(hold.inputs(0)));
  const int staging = writer.add_staging(node, line.name(), bytes);
  hold.add_outputs(staging);
  writer.add_collective(node, start_of(ir::Move::Kind::kAllGather, *ring, staging, staging));
  Instruction& others = writer.add_instruction(node, Instruction::HOLD);
  others.set_type("others");
  others.set_index(hold.index());
  others.add_inputs(staging);
}

}  // namespace

void add_deliveries(plan::Plan& plan, const ir::Program& program, GraphWriter& writer) {
  for (const ir::Delay& delay : program.delays) {
    const ir::Task& to = program.tasks[delay.to];
    const int node = writer.add_node({.name = "deliver",
                                      .role = plan::Node::DELIVER,
                                      .type = Task::SOURCE,
                                      .stage = program.tasks[delay.from].stage,
                                      .chunk = program.tasks[delay.from].chunk,
                                      .firings = to.firings / to.amplification.reply_up_per_steps});
    for (const ir::Delay::Cargo& cargo : delay.cargo) {
      Instruction& deliver = writer.add_instruction(node, Instruction::DELIVER);
      deliver.set_index(line_of(plan, program, delay, cargo));
      deliver.set_task(delay.from);
      deliver.add_outputs(writer.write(cargo.delivered, node));
    }
  }
}

void add_holds(plan::Plan& plan, const ir::Program& program, GraphWriter& writer) {
  if (plan.graphs_size() > 1) return;  // validation leaves no trace
  std::vector<bool> held(plan.delay_lines_size());
  for (const ir::Delay& delay : program.delays) {
    std::optional<int> node;
    for (const ir::Delay::Cargo& cargo : delay.cargo) {
      const int index = line_of(plan, program, delay, cargo);
      if (held[index]) continue;
      held[index] = true;
      if (!node) {
        node = writer.add_node({.name = "hold",
                                .role = plan::Node::HOLD,
                                .type = Task::SINK,
                                .stage = program.tasks[delay.from].stage,
                                .chunk = program.tasks[delay.from].chunk,
                                .firings = plan.delay_lines(index).tokens()});
      }
      Instruction& hold = writer.add_instruction(*node, Instruction::HOLD);
      hold.set_index(index);
      hold.add_inputs(writer.read(cargo.held, *node));
      share_row_count(plan, writer, *node, hold);
    }
  }
}

// With a slot for each token, a step's deliveries all leave at its start, and so neither stage ever
// waits for the other's work.
void size_delayed_edges(const ir::Program& program, GraphWriter& writer) {
  plan::Graph& graph = writer.graph();
  for (const ir::Delay& delay : program.delays) {
    const int node = writer.producer_of(delay.cargo[0].delivered);
    for (plan::Edge& edge : *graph.mutable_edges()) {
      if (edge.from() != node) continue;
      edge.set_reason(fmt::format("{} from task {}, with delay={}", edge.reason(),
                                  quote(program.tasks[delay.from].name), delay.steps));
      edge.set_buffer(delay.buffer.value_or(edge.has_ring() ? graph.nodes(node).firings() : 0));
    }
  }
}

}  // namespace sortie
