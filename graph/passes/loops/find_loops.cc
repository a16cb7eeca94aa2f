#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "graph/ops/loop_ops.h"
#include "graph/passes/build.h"

namespace sortie {
namespace {

constexpr int kNone = -1;

// Moves the ops that start the loop to a task of their own.
ir::Loop cut_in_two(ir::Program& program, int cond, int64_t max_iterations) {
  const auto start = static_cast<int>(program.tasks.size());
  ir::Task& end = program.tasks[cond];
  end.type = ir::TaskType::kCompute;
  ir::Task task{.name = end.name + " (start)", .field = end.field, .pin = end.pin};
  const auto starts = [](const ir::Op& op) { return op.definition == &first_op(); };
  std::ranges::copy_if(end.ops, std::back_inserter(task.ops), starts);
  std::erase_if(end.ops, starts);
  for (ir::Op& op : task.ops) op.task = start;
  const bool computes = std::ranges::any_of(end.ops, [](const ir::Op& op) {
    return op.definition != &next_op() && op.definition != &until_op();
  });
  if (!computes) end.pin.reset();
  program.tasks.push_back(std::move(task));
  return {.start = start, .end = cond, .max_iterations = max_iterations};
}

class LoopFinder {
 public:
  LoopFinder(ir::Program& program, const SourceMap& map)
      : program_(program),
        map_(map),
        producers_(program.values.size()),
        followers_(program.tasks.size()),
        leaders_(program.tasks.size()),
        loop_of_(program.tasks.size(), kNone) {
    for (const ir::Task& task : program.tasks) {
      for (const ir::Op& op : task.ops) {
        for (const ir::ValueId id : op.outputs) {
          producers_[id] = {op.task, op.definition == &next_op()};
        }
      }
    }
    for (const ir::Task& task : program.tasks) {
      for (const ir::Op& op : task.ops) {
        for (const ir::ValueId id : op.inputs) join(producers_[id].task, op.task);
      }
    }
    for (const ir::Link& link : program.links) join(link.from, link.to);
  }

  void find_bodies(std::vector<ir::Loop>& loops) {
    for (const ir::Loop& loop : loops) loop_of_[loop.start] = loop_of_[loop.end] = loop.end;
    for (ir::Loop& loop : loops) find_body(loop);
    for (const ir::Task& task : program_.tasks) {
      for (const ir::Op& op : task.ops) check_op(op);
    }
    for (const auto* mentions : {&program_.fetches, &program_.objectives}) {
      for (const ir::Mention& mention : *mentions) check_outside(mention.value, mention.field);
    }
  }

  // A tensor from outside goes round with its rows, as a carry that never changes.
  void carry_constants(const ir::Loop& loop) {
    std::map<ir::ValueId, ir::ValueId> carried;
    std::vector<int> readers = loop.body;
    readers.push_back(loop.end);
    std::vector<ir::Op>& firsts = program_.tasks[loop.start].ops;
    for (const int task : readers) {
      for (ir::Op& op : program_.tasks[task].ops) {
        for (ir::ValueId& id : op.inputs) {
          if (program_.values[id].kind == ir::Value::Kind::kParam || owner_of(id) == loop.end) {
            continue;
          }
          const auto [entry, fresh] = carried.try_emplace(id);
          if (fresh) {
            entry->second = program_.add({.name = program_.values[id].name});
            firsts.push_back({.inputs = {id},
                              .outputs = {entry->second},
                              .attributes = {{"carry", std::ssize(firsts)}},
                              .task = loop.start,
                              .field = op.field,
                              .definition = &first_op()});
          }
          id = entry->second;
        }
      }
    }
  }

  // An edge into a loop holds back its start.
  void redirect_edges(const ir::Loop& loop) {
    for (ir::Link& link : program_.links) {
      const bool from_loop = loop_of_[link.from] == loop.end;
      const bool to_loop = loop_of_[link.to] == loop.end;
      if ((from_loop || to_loop) && link.buffer) {
        map_.fail(link.field + ".buffer",
                  fmt::format("an edge of loop {} cannot have a buffer, as its slots move in "
                              "step. Remove it.",
                              name_of(loop.end)));
      }
      if (to_loop && !from_loop) link.to = loop.start;
      if (to_loop && link.from == loop.end) link.from = loop.start;
    }
  }

 private:
  struct Producer {
    int task = kNone;
    bool is_last = false;  // of a carry
  };

  void join(int from, int to) {
    if (from == kNone || from == to) return;
    followers_[from].push_back(to);
    leaders_[to].push_back(from);
  }

  std::string name_of(int task) const { return quote(program_.tasks[task].name); }

  // The loop within which alone the value exists.
  int owner_of(ir::ValueId id) const {
    const Producer& producer = producers_[id];
    return producer.task == kNone || producer.is_last ? kNone : loop_of_[producer.task];
  }

  static std::set<int> reach(const std::vector<std::vector<int>>& edges, int from, int wall) {
    std::set<int> reached;
    for (std::vector<int> open{from}; !open.empty();) {
      const int task = open.back();
      open.pop_back();
      for (const int other : edges[task]) {
        if (other != wall && other != from && reached.insert(other).second) open.push_back(other);
      }
    }
    return reached;
  }

  void find_body(ir::Loop& loop) {
    const std::set<int> leading_back = reach(leaders_, loop.end, loop.start);
    for (const int id : reach(followers_, loop.start, loop.end)) {
      if (!leading_back.contains(id)) continue;
      const ir::Task& task = program_.tasks[id];
      if (loop_of_[id] != kNone) {
        map_.fail(task.field, fmt::format("loops {} and {} are nested, or share a task. Sortie "
                                          "runs loops only one after another.",
                                          name_of(loop.end), name_of(loop_of_[id])));
      }
      if (task.type != ir::TaskType::kCompute) {
        map_.fail(task.field + ".type",
                  fmt::format("task {} is in loop {}, so it must be a COMPUTE task.", name_of(id),
                              name_of(loop.end)));
      }
      loop_of_[id] = loop.end;
      loop.body.push_back(id);
    }
  }

  void check_outside(ir::ValueId id, const std::string& field) const {
    if (owner_of(id) == kNone) return;
    map_.fail(field, fmt::format("{} exists only within loop {}, and this use of it does not lead "
                                 "to a `next` or to `until`. To use it after the loop, make it a "
                                 "carry's `next`, and read that carry's `last`.",
                                 quote(program_.values[id].name), name_of(owner_of(id))));
  }

  void check_op(const ir::Op& op) const {
    const int loop = op.definition == &first_op() ? kNone : loop_of_[op.task];
    for (const ir::ValueId id : op.inputs) {
      if (owner_of(id) != loop) check_outside(id, op.field);
      if (producers_[id].is_last && producers_[id].task == loop) {
        map_.fail(op.field, fmt::format("{} reads {} within loop {}, but it exists only after it.",
                                        describe(program_, op), quote(program_.values[id].name),
                                        name_of(loop)));
      }
    }
    const bool drops_rows = op.definition->user != nullptr && op.definition->user->changes_rows;
    if (loop == kNone || (!drops_rows && !op.definition->is_loss)) return;
    map_.fail(
        op.field,
        fmt::format("{}: {} cannot be in loop {}. Move it before or after the loop.",
                    describe(program_, op),
                    drops_rows ? "an operator that changes its rows" : "a loss", name_of(loop)));
  }

  ir::Program& program_;
  const SourceMap& map_;
  std::vector<Producer> producers_;
  std::vector<std::vector<int>> followers_;
  std::vector<std::vector<int>> leaders_;
  std::vector<int> loop_of_;  // by task: the loop's end
};

}  // namespace

// Finds each loop's body, and has the cond carry whatever else the body reads.
void find_loops(Build& build) {
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  const Job& job = build.job;
  std::vector<ir::Loop>& loops = program.loops;
  for (int id = 0; id < job.program().task_size(); ++id) {
    if (program.tasks[id].type != ir::TaskType::kCond) continue;
    if (job.has_optimizer()) {
      map.fail(program.tasks[id].field + ".type",
               fmt::format("task {} is a loop, and a job with an optimizer cannot have one. To "
                           "train through it, write its iterations out as tasks.",
                           quote(program.tasks[id].name)));
    }
    loops.push_back(cut_in_two(program, id, job.program().task(id).max_iterations()));
  }
  if (loops.empty()) return;
  LoopFinder finder(program, map);
  finder.find_bodies(loops);
  for (const ir::Loop& loop : loops) {
    finder.carry_constants(loop);
    finder.redirect_edges(loop);
  }
}

}  // namespace sortie
