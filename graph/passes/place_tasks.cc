#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "graph/passes/program_passes.h"

namespace sortie {
namespace {

// What an op that is bound by memory costs for each element, and any op for being launched.
constexpr double kFlopsPerElement = 16;
constexpr double kFlopsPerOp = 1000;
// Keep sums of costs and of bytes from overflowing.
constexpr double kMostTaskFlops = 1e13;
constexpr double kMostMicroBatchBytes = 1e13;

double flops_of(const ir::Op& op, const ir::Program& program, int64_t rows) {
  const auto types = [&](const std::vector<ir::ValueId>& ids) {
    std::vector<TensorType> result;
    for (const ir::ValueId id : ids) {
      const ir::Value& value = program.values[id];
      result.push_back({value.type.dtype, with_rows(value.type.shape, rows)});
    }
    return result;
  };
  const std::vector<TensorType> inputs = types(op.inputs);
  const std::vector<TensorType> outputs = types(op.outputs);
  if (op.definition->flops != nullptr) return op.definition->flops(inputs, outputs);
  double elements = 0;
  for (const TensorType& type : op.definition->is_loss ? inputs : outputs) {
    elements += static_cast<double>(type.shape.elements());
  }
  return kFlopsPerElement * elements;
}

void estimate_costs(ir::Program& program, int64_t rows, const SourceMap& map) {
  for (const ir::Value& value : program.values) {
    if (!has_rows(value.type.shape)) continue;
    const auto row_bytes = value.type.shape.elements(1) * size_of(value.type.dtype);
    if (static_cast<double>(rows) * static_cast<double>(row_bytes) > kMostMicroBatchBytes) {
      map.fail("data.batch_size",
               fmt::format("one micro-batch of {} would take over 10 TB. Use a smaller batch.",
                           quote(value.name)));
    }
  }
  for (ir::Task& task : program.tasks) {
    double flops = 1;
    for (const ir::Op& op : task.ops) flops += kFlopsPerOp + flops_of(op, program, rows);
    task.cost = static_cast<int64_t>(std::min(flops, kMostTaskFlops));
  }
}

// Fills parts in turn up to `limit`, and leaves a task for each later part. Returns each task's
// part, which is beyond the last if the limit is too low.
std::vector<int> fill_parts(const std::vector<int64_t>& costs, int parts, int64_t limit) {
  std::vector<int> assigned;
  int part = 0;
  int64_t load = 0;
  for (const int64_t cost : costs) {
    const auto tasks_left = std::ssize(costs) - std::ssize(assigned);
    if (!assigned.empty() && (load + cost > limit || tasks_left < parts - part)) {
      ++part;
      load = 0;
    }
    load += cost;
    assigned.push_back(part);
  }
  return assigned;
}

// Cuts a run of tasks into parts so that the heaviest is as light as it can be.
std::vector<int> balance(const std::vector<int64_t>& costs, int parts) {
  int64_t low = std::ranges::max(costs);
  int64_t high = std::accumulate(costs.begin(), costs.end(), int64_t{0});
  while (low < high) {
    const int64_t limit = std::midpoint(low, high);
    if (fill_parts(costs, parts, limit).back() < parts) {
      high = limit;
    } else {
      low = limit + 1;
    }
  }
  return fill_parts(costs, parts, low);
}

// Spreads a run of tasks from one stage to another. Only its ends may be pinned.
void spread(ir::Program& program, std::span<const int> run, int first_stage, int last_stage,
            int micro_batches) {
  std::vector<int64_t> costs;
  for (const int id : run) {
    const ir::Task& task = program.tasks[id];
    const double runs = 1.0 * task.firings / micro_batches / task.amplification.run_per_steps;
    costs.push_back(
        static_cast<int64_t>(std::min(static_cast<double>(task.cost) * runs, kMostTaskFlops)));
  }
  const std::vector<int> parts = balance(costs, std::max(1, last_stage - first_stage + 1));
  for (size_t i = 0; i < run.size(); ++i) {
    ir::Task& task = program.tasks[run[i]];
    task.stage = task.pin.value_or(first_stage + parts[i]);
  }
}

// Pins may lead a micro-batch back to an earlier stage, which starts another lap.
void number_chunks(ir::Program& program) {
  std::vector<int> laps(program.tasks.size());
  for (const int id : program.order) {
    for (const int other : program.tasks[id].upstream) {
      const bool back = program.tasks[other].stage > program.tasks[id].stage;
      laps[id] = std::max(laps[id], laps[other] + (back ? 1 : 0));
    }
  }
  const auto visit = [&](int id) { return std::pair(laps[id], program.tasks[id].stage); };
  std::ranges::stable_sort(program.order, {}, visit);
  for (size_t i = 1; i < program.order.size(); ++i) {
    const int before = program.order[i - 1];
    const int id = program.order[i];
    program.tasks[id].chunk = program.tasks[before].chunk + (visit(id) == visit(before) ? 0 : 1);
  }
}

}  // namespace

void place_tasks(ir::Program& program, const Settings& settings, const SourceMap& map) {
  const int stages = settings.degrees.pp;
  for (const ir::Task& task : program.tasks) {
    if (task.pin.value_or(0) >= 0 && task.pin.value_or(0) < stages) continue;
    map.fail(task.field + ".stage",
             fmt::format("task {} is pinned to stage {}, outside the mesh: pp is {}, so the last "
                         "stage is {}. Change the pin, or raise pp.",
                         quote(task.name), *task.pin, stages, stages - 1));
  }
  if (stages > std::ssize(program.tasks)) {
    map.fail("mesh.pp",
             fmt::format("there are more stages than tasks: pp is {}, and {} has {}. "
                         "Lower pp, or split a task in two.",
                         stages, map.where("program"), counted(std::ssize(program.tasks), "task")));
  }
  estimate_costs(program, settings.max_rows(), map);

  const std::span<const int> order = program.order;
  size_t begin = 0;
  int stage = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    const std::optional<int> pin = program.tasks[order[i]].pin;
    if (!pin && i + 1 < order.size()) continue;
    spread(program, order.subspan(begin, i + 1 - begin), stage, pin.value_or(stages - 1),
           *settings.micro_batches);
    begin = i;
    stage = pin.value_or(0);
  }
  number_chunks(program);
}

}  // namespace sortie
