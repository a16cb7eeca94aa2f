#include <fmt/core.h>

#include <algorithm>
#include <queue>

#include "base/text.h"
#include "graph/passes/build.h"

namespace sortie {
namespace {

struct Dependency {
  int on = 0;
  ir::ValueId through = ir::kNoValue;  // none for an edge of the job
  const std::string* field = nullptr;
};
using Dependencies = std::vector<std::vector<Dependency>>;

// Keeps the given order wherever it can. Leaves out whatever is on a cycle or behind one.
std::vector<int> producers_first(const Dependencies& dependencies) {
  std::vector<std::vector<int>> followers(dependencies.size());
  std::vector<size_t> unmet(dependencies.size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int item = 0; item < std::ssize(dependencies); ++item) {
    for (const Dependency& dependency : dependencies[item])
      followers[dependency.on].push_back(item);
    unmet[item] = dependencies[item].size();
    if (unmet[item] == 0) ready.push(item);
  }
  std::vector<int> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const int follower : followers[order.back()]) {
      if (--unmet[follower] == 0) ready.push(follower);
    }
  }
  return order;
}

std::vector<int> sort_or_refuse(const Dependencies& dependencies, const ir::Program& program,
                                const std::function<std::string(int)>& name, const SourceMap& map) {
  std::vector<int> order = producers_first(dependencies);
  if (order.size() == dependencies.size()) return order;

  std::vector<bool> sorted(dependencies.size());
  for (const int item : order) sorted[item] = true;
  const auto blocker = [&](int item) {
    return *std::ranges::find_if(dependencies[item],
                                 [&](const Dependency& other) { return !sorted[other.on]; });
  };
  auto start = static_cast<int>(std::find(sorted.begin(), sorted.end(), false) - sorted.begin());
  for (std::vector<bool> seen(sorted.size()); !seen[start]; start = blocker(start).on) {
    seen[start] = true;
  }
  std::string cycle;
  int item = start;
  do {
    const Dependency next = blocker(item);
    cycle += next.through == ir::kNoValue
                 ? fmt::format("\n  {} has an edge from {} ({})", name(item), name(next.on),
                               map.where(*next.field))
                 : fmt::format("\n  {} reads {} from {} ({})", name(item),
                               quote(program.values[next.through].name), name(next.on),
                               map.where(*next.field));
    item = next.on;
  } while (item != start);
  map.fail(*blocker(start).field, "the program has a cycle, so nothing on it can run first:" +
                                      cycle + "\nRemove one of these dependencies.");
}

struct Producer {
  int task = -1;
  int op = -1;
};

void sort_ops(ir::Task& task, const std::vector<Producer>& producers, const ir::Program& program,
              const SourceMap& map) {
  Dependencies dependencies(task.ops.size());
  for (size_t i = 0; i < task.ops.size(); ++i) {
    const ir::Op& op = task.ops[i];
    for (const ir::ValueId input : op.inputs) {
      if (producers[input].task != op.task) continue;
      dependencies[i].push_back({producers[input].op, input, &op.field});
    }
  }
  const auto name = [&](int op) { return describe(program, task.ops[op]); };
  std::vector<ir::Op> sorted;
  for (const int op : sort_or_refuse(dependencies, program, name, map)) {
    sorted.push_back(std::move(task.ops[op]));
  }
  task.ops = std::move(sorted);
}

void check_ends(const ir::Task& task, const ir::Task& upstream, const std::string& field,
                const SourceMap& map) {
  const auto refuse = [&](const ir::Task& end, std::string_view type) {
    map.fail(field, fmt::format("task {} follows {}, but {} is a {}. Make it a COMPUTE task.",
                                quote(task.name), quote(upstream.name), quote(end.name), type));
  };
  if (task.type == ir::TaskType::kSource) refuse(task, "SOURCE, which follows nothing");
  if (upstream.type == ir::TaskType::kSink) refuse(upstream, "SINK, which nothing follows");
}

}  // namespace

// Orders the tasks, and the ops within each, so that producers come first.
void sort_tasks(Build& build) {
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  std::vector<Producer> producers(program.values.size());
  for (const ir::Task& task : program.tasks) {
    for (int i = 0; i < std::ssize(task.ops); ++i) {
      for (const ir::ValueId output : task.ops[i].outputs)
        producers[output] = {task.ops[i].task, i};
    }
  }
  Dependencies dependencies(program.tasks.size());
  for (ir::Task& task : program.tasks) {
    sort_ops(task, producers, program, map);
    for (const ir::Op& op : task.ops) {
      for (const ir::ValueId input : op.inputs) {
        const int producer = producers[input].task;
        task.reads_data |= program.values[input].kind == ir::Value::Kind::kInput;
        if (producer < 0 || producer == op.task) continue;
        dependencies[op.task].push_back({producer, input, &op.field});
      }
    }
  }
  for (const ir::Link& link : program.links) {
    dependencies[link.to].push_back({.on = link.from, .field = &link.field});
  }
  const auto name = [&](int task) { return "task " + quote(program.tasks[task].name); };
  program.order = sort_or_refuse(dependencies, program, name, map);
  for (size_t i = 0; i < dependencies.size(); ++i) {
    for (const Dependency& dependency : dependencies[i]) {
      check_ends(program.tasks[i], program.tasks[dependency.on], *dependency.field, map);
      program.tasks[i].upstream.push_back(dependency.on);
    }
  }
}

}  // namespace sortie
