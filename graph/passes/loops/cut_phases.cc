#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "graph/ops/loop_ops.h"
#include "graph/passes/loops/loops.h"

namespace sortie {
namespace {

using Kind = ir::Op::Kind;

constexpr int kInLoop = -1;

// Phase k runs just before loop k.
class PhaseCutter {
 public:
  PhaseCutter(plan::Plan& plan, const ir::Program& program, const SourceMap& map)
      : plan_(plan),
        program_(program),
        loops_(program.loops),
        map_(map),
        phases_(loops_.size() + 1),
        phase_of_(program.tasks.size()),
        bodies_(loops_.size()),
        conds_(loops_.size()) {
    number_phases();
    for (const int id : program.order) {
      if (phase_of_[id] != kInLoop) phases_[phase_of_[id]][id] = program.tasks[id];
    }
    for (int loop = 0; loop < std::ssize(loops_); ++loop) cut_loop(loop);
    shelve_what_passes_a_loop();
  }

  std::vector<GraphDraft> graphs() const {
    std::vector<GraphDraft> graphs;
    for (int phase = 0; phase < std::ssize(phases_); ++phase) {
      ir::Program part = part_with(phases_[phase]);
      std::ranges::copy_if(program_.links, std::back_inserter(part.links), [&](const auto& link) {
        return phase_of_[link.from] == phase && phase_of_[link.to] == phase;
      });
      if (phase == last_phase()) part.fetches = program_.fetches;
      chunk_by_stage(part, part.tasks[part.order[0]].stage);
      if (phase == last_phase()) {
        graphs.push_back(
            {.name = "after " + conds_.back().loop.name(), .program = std::move(part)});
        break;
      }
      const Cond& cond = conds_[phase];
      graphs.push_back({.name = "before " + cond.loop.name(), .program = std::move(part)});
      graphs.push_back(
          {.name = cond.loop.name(), .program = part_with(bodies_[phase]), .cond = cond});
      chunk_by_stage(graphs.back().program, cond.stage);
    }
    return graphs;
  }

 private:
  using Tasks = std::map<int, ir::Task>;  // by index in the program

  int last_phase() const { return static_cast<int>(loops_.size()); }

  // Each task runs as early as it can.
  void number_phases() {
    for (int loop = 0; loop < std::ssize(loops_); ++loop) {
      phase_of_[loops_[loop].start] = loop;
      phase_of_[loops_[loop].end] = loop + 1;
      for (const int id : loops_[loop].body) phase_of_[id] = kInLoop;
    }
    for (const int id : program_.order) {
      if (phase_of_[id] == kInLoop) continue;
      const ir::Task& task = program_.tasks[id];
      for (const int other : task.upstream) {
        phase_of_[id] = std::max(phase_of_[id], phase_of_[other]);
      }
      if (task.amplification.plain() || phase_of_[id] == last_phase()) continue;
      map_.fail(task.field, fmt::format("amplifier {} does not follow loop {}, and Sortie can "
                                        "change the rate only after a job's last loop.",
                                        quote(task.name), name_of(loops_.back())));
    }
    for (const ir::Link& link : program_.links) {
      if (!link.buffer || phase_of_[link.from] == phase_of_[link.to]) continue;
      map_.fail(link.field + ".buffer",
                fmt::format("this edge passes loop {}, which starts once all micro-batches of a "
                            "step have reached it. Remove its buffer.",
                            name_of(loops_[phase_of_[link.from]])));
    }
  }

  std::string name_of(const ir::Loop& loop) const { return quote(program_.tasks[loop.end].name); }

  // Gives a keep or a recall a new shelf.
  int shelve(ir::Op& op, int stage, int places) {
    const ir::ValueId id = op.kind == Kind::kKeep ? op.inputs[0] : op.outputs[0];
    return op.shelf = add_shelf(plan_, program_.values[id], stage, places);
  }

  // The start's keeps run before the loop, and the end's recalls after it. The rest is the cond's.
  void cut_loop(int index) {
    const ir::Loop& tasks = loops_[index];
    ir::Task& start = phases_[index].at(tasks.start);
    ir::Task& after = phases_[index + 1].at(tasks.end);
    Cond& cond = conds_[index];
    cond = {.task = tasks.end, .stage = start.stage};
    cond.loop.set_name(after.name);
    cond.loop.set_max_iterations(tasks.max_iterations);
    const auto carry_of = [&](const ir::Op& op) {
      const auto carry = static_cast<int>(op.attributes.integer("carry"));
      while (carry >= cond.loop.carries_size()) cond.loop.add_carries();
      return cond.loop.mutable_carries(carry);
    };
    const int micro_batches = plan_.micro_batches();

    for (ir::Op& op : std::exchange(start.ops, {})) {
      if (op.kind == Kind::kKeep) carry_of(op)->set_first(shelve(op, cond.stage, micro_batches));
      if (op.kind == Kind::kRecall) carry_of(op)->set_current(shelve(op, cond.stage, 1));
      (op.kind == Kind::kRecall ? cond.recalls : start.ops).push_back(std::move(op));
    }
    for (const int id : tasks.body) bodies_[index][id] = program_.tasks[id];
    std::vector<ir::Op> ops = std::exchange(after.ops, {});
    ir::Task& end = bodies_[index][tasks.end] = after;
    after.stage = cond.stage;
    for (ir::Op& op : ops) {
      if (op.kind == Kind::kRecall) {
        carry_of(op)->set_last(shelve(op, cond.stage, micro_batches));
        after.ops.push_back(std::move(op));
      } else if (op.kind == Kind::kKeep) {
        const int shelf = shelve(op, cond.stage, 1);
        op.definition == &until_op() ? cond.loop.set_until(shelf) : carry_of(op)->set_next(shelf);
        cond.keeps.push_back(std::move(op));
      } else {
        end.ops.push_back(std::move(op));
      }
    }
    check_lasts(cond, after);
  }

  // It would depend on which rows share a micro-batch.
  void check_lasts(const Cond& cond, const ir::Task& after) const {
    if (!cond.loop.has_until() || !has_rows(shape_from(plan_.shelves(cond.loop.until()).shape()))) {
      return;
    }
    for (const ir::Op& recall : after.ops) {
      const ir::Value& last = program_.values[recall.outputs[0]];
      if (has_rows(last.type.shape)) continue;
      map_.fail(recall.field, fmt::format("{} has no rows, but rows leave loop {} at different "
                                          "times. Give this carry rows, or remove its `last`.",
                                          quote(last.name), quote(cond.loop.name())));
    }
  }

  // Its producer keeps it, and stands in each phase that reads it as a task that only recalls.
  void shelve_what_passes_a_loop() {
    std::map<ir::ValueId, int> producers;
    std::map<ir::ValueId, int> shelves;
    for (int phase = 0; phase <= last_phase(); ++phase) {
      std::vector<ir::ValueId> read;
      for (const auto& [id, task] : phases_[phase]) {
        for (const ir::Op& op : task.ops) {
          read.insert(read.end(), op.inputs.begin(), op.inputs.end());
          for (const ir::ValueId output : op.outputs) producers[output] = id;
        }
      }
      if (phase == last_phase()) {
        for (const ir::Mention& fetch : program_.fetches) read.push_back(fetch.value);
      }
      std::ranges::sort(read);
      read.erase(std::unique(read.begin(), read.end()), read.end());
      for (const ir::ValueId id : read) {
        if (program_.values[id].kind != ir::Value::Kind::kComputed) continue;
        const int task = producers.at(id);
        if (phase_of_[task] == phase) continue;
        ir::Task& producer = phases_[phase_of_[task]].at(task);
        if (program_.values[id].lengths) {
          map_.fail(producer.field,
                    fmt::format("the length of {} varies, so it cannot wait for a loop. Pass it "
                                "through the operator \"pad\" in task {}.",
                                quote(program_.values[id].name), quote(producer.name)));
        }
        if (!shelves.contains(id)) {
          producer.ops.push_back({.kind = Kind::kKeep, .inputs = {id}, .task = task});
          shelves[id] = shelve(producer.ops.back(), producer.stage, plan_.micro_batches());
        }
        ir::Op recall{.kind = Kind::kRecall, .outputs = {id}, .task = task};
        recall.shelf = shelves[id];
        const ir::Task stand_in{
            .name = producer.name, .firings = producer.firings, .stage = producer.stage};
        phases_[phase].try_emplace(task, stand_in).first->second.ops.push_back(std::move(recall));
      }
    }
  }

  ir::Program part_with(const Tasks& tasks) const {
    ir::Program part = program_;
    for (const auto& [id, task] : tasks) part.tasks[id] = task;
    std::erase_if(part.order, [&](int id) { return !tasks.contains(id); });
    part.links.clear();
    part.fetches.clear();
    return part;
  }

  plan::Plan& plan_;
  const ir::Program& program_;
  const std::vector<ir::Loop>& loops_;
  const SourceMap& map_;
  std::vector<Tasks> phases_;
  std::vector<int> phase_of_;  // by task; a loop's end counts to the phase after it
  std::vector<Tasks> bodies_;
  std::vector<Cond> conds_;
};

}  // namespace

// Replaces the graph of a job with loops by one for each phase and loop.
void cut_phases(Build& build) {
  if (build.graphs[0].program.loops.empty()) return;
  build.graphs = PhaseCutter(build.plan, build.graphs[0].program, build.map).graphs();
  // A schedule orders training, and these graphs have only some of its chunks.
  build.settings.schedule = {.name = "1f1b"};
}

}  // namespace sortie
