#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "base/text.h"
#include "graph/ops/op.h"
#include "graph/passes/build.h"
#include "graph/passes/delays.h"

namespace sortie {
namespace {

std::string describe_delay(const ir::Program& program, const ir::Delay& delay) {
  return fmt::format("the edge from {} to {} has delay {}", quote(program.tasks[delay.from].name),
                     quote(program.tasks[delay.to].name), delay.steps);
}

// A task's edge to itself delays what an op reads from itself or from an op listed after it.
void cut(ir::Program& program, ir::Delay& delay) {
  std::set<ir::ValueId> made;
  for (const ir::Op& op : program.tasks[delay.from].ops) {
    made.insert(op.outputs.begin(), op.outputs.end());
  }
  std::map<ir::ValueId, ir::ValueId> delivered;
  for (ir::Op& op : program.tasks[delay.to].ops) {
    for (ir::ValueId& input : op.inputs) {
      if (!made.contains(input)) continue;
      const auto [entry, fresh] = delivered.try_emplace(input);
      if (fresh) {
        entry->second =
            program.add({.name = fmt::format("{}[-{}]", program.values[input].name, delay.steps)});
        delay.cargo.push_back({.held = input, .delivered = entry->second});
      }
      input = entry->second;
    }
    for (const ir::ValueId output : op.outputs) made.erase(output);
  }
}

// By value: whether all micro-batches of all replicas compute the same from the parameters.
std::vector<bool> find_per_step(const ir::Program& program) {
  std::vector<bool> per_step(program.values.size());
  for (const ir::Param& param : program.params) per_step[param.value] = true;
  for (const int task : program.order) {
    if (!program.tasks[task].amplification.plain()) continue;
    for (const ir::Op& op : program.tasks[task].ops) {
      const bool alike = op.definition->user == nullptr &&
                         std::ranges::all_of(op.inputs, [&](int id) { return per_step[id]; });
      for (const ir::ValueId id : op.outputs) {
        per_step[id] = alike && !has_rows(program.values[id].type.shape);
      }
    }
  }
  return per_step;
}

// Losses never exist as tensors, and resolve_losses has removed the ops that combine them.
bool is_loss(const ir::Task& task, ir::ValueId id) {
  return std::ranges::none_of(task.ops, [&](const ir::Op& op) {
    return op.loss < 0 && std::ranges::count(op.outputs, id) > 0;
  });
}

}  // namespace

// Finds each edge's cargo, and has its reader read new values instead.
void cut_delayed_edges(Build& build) {
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  std::set<std::pair<int, int>> ends;
  for (const ir::Link& link : program.links) ends.emplace(link.from, link.to);
  const bool has_loop = std::ranges::count(program.tasks, ir::TaskType::kCond, &ir::Task::type) > 0;
  for (ir::Delay& delay : program.delays) {
    const auto refuse = [&](std::string_view cause) {
      map.fail(delay.field + ".delay",
               fmt::format("{}, but {}", describe_delay(program, delay), cause));
    };
    if (has_loop)
      refuse("the job has a loop, and no step of a loop's job may read an earlier one.");
    if (!ends.emplace(delay.from, delay.to).second) {
      refuse("another edge joins the same tasks. Keep one of them.");
    }
    cut(program, delay);
    if (!delay.cargo.empty()) continue;
    refuse(
        "it carries nothing: the second task reads no tensor that the first makes. To pass on a "
        "parameter or an input, give the first an \"identity\" op on it, and read its output.");
  }
}

// Refuses cargo that cannot be held or whose rates differ, and finds what follows from parameters
// alone.
void check_delayed_cargo(Build& build) {
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  if (program.delays.empty()) return;
  const std::vector<bool> per_step = find_per_step(program);
  for (ir::Delay& delay : program.delays) {
    const ir::Task& from = program.tasks[delay.from];
    const ir::Task& to = program.tasks[delay.to];
    const int sent = from.firings / from.amplification.send_down_per_steps;
    const int read = to.firings / to.amplification.reply_up_per_steps;
    for (ir::Delay::Cargo& cargo : delay.cargo) {
      const ir::Value& value = program.values[cargo.held];
      const auto refuse = [&](std::string_view cause) {
        map.fail(
            delay.field + ".delay",
            fmt::format("{}, but {} {}", describe_delay(program, delay), quote(value.name), cause));
      };
      if (is_loss(from, cargo.held)) refuse("is a loss, which no micro-batch can see.");
      if (value.lengths) refuse("is a sequence, whose length changes from step to step.");
      cargo.per_step = per_step[cargo.held];
      if (cargo.per_step || sent == read) continue;
      refuse(fmt::format(
          "is sent {} in a step and read {}. Pass it through an amplifier, so that they agree.",
          counted(sent, "time"), counted(read, "time")));
    }
  }
}

}  // namespace sortie
