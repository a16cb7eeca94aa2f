#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "base/text.h"
#include "graph/passes/build.h"

namespace sortie {
namespace {

// Two of the longest periods. Patterns that part only later are caught when they do.
constexpr int64_t kRunsCompared = 1 << 17;

// The amplifiers that rows have passed, which decide in which tokens a value has any.
class Routes {
 public:
  static constexpr int kDirect = -1;

  int extended(int route, int task, const ir::Amplification& by) {
    if (by.plain()) return route;
    const auto [known, added] = ids_.try_emplace(
        {route, by.run_per_steps, by.run_at_offset, by.send_down_per_steps, by.reply_up_per_steps},
        static_cast<int>(hops_.size()));
    if (added) hops_.push_back({route, task, by});
    return known->second;
  }

  bool can_skip() const {
    return std::ranges::any_of(
        hops_, [](const Hop& hop) { return hop.by.run_per_steps > hop.by.send_down_per_steps; });
  }

  // The task that leaves this token empty. Tokens count from 0 over all steps.
  std::optional<int> skipper(int route, int64_t token) const {
    for (; route != kDirect; route = hops_[route].before) {
      const ir::Amplification& by = hops_[route].by;
      const int64_t first = token * by.send_down_per_steps;
      const int64_t last = first + by.send_down_per_steps - 1;
      const int64_t last_run =
          last - (last + by.run_per_steps - by.run_at_offset) % by.run_per_steps;
      if (last_run < first) return hops_[route].task;
      token = last_run / by.reply_up_per_steps;
    }
    return std::nullopt;
  }

 private:
  struct Hop {
    int before;
    int task;
    ir::Amplification by;
  };
  std::vector<Hop> hops_;
  std::map<std::tuple<int, int, int, int, int>, int> ids_;
};

class RowCheck {
 public:
  RowCheck(const ir::Program& program, const SourceMap& map) : program_(program), map_(map) {
    for (const ir::ValueId input : program.inputs) route_of_[input] = Routes::kDirect;
  }

  void check(int id) {
    const ir::Task& task = program_.tasks[id];
    for (const ir::Op& op : task.ops) check(op, task.amplification);
    // Only other tasks see what this one skips.
    for (const ir::Op& op : task.ops) {
      for (const ir::ValueId output : op.outputs) {
        const auto route = route_of_.find(output);
        if (route == route_of_.end()) continue;
        route->second = routes_.extended(route->second, id, task.amplification);
      }
    }
  }

 private:
  void check(const ir::Op& op, const ir::Amplification& by) {
    std::optional<ir::ValueId> first;
    bool reads_rows = false;
    // The table of take_rows has rows of its own.
    for (size_t i = op.type == "take_rows" ? 1 : 0; i < op.inputs.size(); ++i) {
      const ir::ValueId input = op.inputs[i];
      reads_rows |= has_rows(program_.values[input].type.shape);
      if (!route_of_.contains(input)) continue;
      if (first) compare(op, by, *first, input);
      first = first.value_or(input);
    }
    const bool chooses_rows =
        op.definition && op.definition->user && op.definition->user->changes_rows;
    if (chooses_rows || (reads_rows && !first)) return;
    for (const ir::ValueId output : op.outputs) {
      if (!has_rows(program_.values[output].type.shape)) continue;
      route_of_[output] = first ? route_of_[*first] : Routes::kDirect;
    }
  }

  void compare(const ir::Op& op, const ir::Amplification& by, ir::ValueId a, ir::ValueId b) const {
    if (route_of_.at(a) == route_of_.at(b) || !routes_.can_skip()) return;
    for (int64_t run = 0; run < kRunsCompared; ++run) {
      const int64_t token = (run * by.run_per_steps + by.run_at_offset) / by.reply_up_per_steps;
      const std::optional of_a = routes_.skipper(route_of_.at(a), token);
      const std::optional of_b = routes_.skipper(route_of_.at(b), token);
      if (of_a && !of_b) refuse(op, *of_a, a, b);
      if (of_b && !of_a) refuse(op, *of_b, b, a);
    }
  }

  [[noreturn]] void refuse(const ir::Op& op, int skipper, ir::ValueId empty,
                           ir::ValueId full) const {
    const ir::Task& amplifier = program_.tasks[skipper];
    map_.fail(op.field,
              fmt::format("{}: task {} runs its ops on only 1 firing in {}, so {} has no rows at "
                          "times when {} has some. Pass both through that task, with an "
                          "\"identity\" op if need be.",
                          describe(program_, op), quote(amplifier.name),
                          amplifier.amplification.run_per_steps, quote(program_.values[empty].name),
                          quote(program_.values[full].name)));
  }

  const ir::Program& program_;
  const SourceMap& map_;
  Routes routes_;
  std::map<ir::ValueId, int> route_of_;  // of values with rows that no user's operator has chosen
};

}  // namespace

// Refuses an op that would get rows in one input, and none in another because an amplifier skipped
// that firing.
void check_skipped_rows(Build& build) {
  RowCheck check(build.program, build.map);
  for (const int task : build.program.order) check.check(task);
}

}  // namespace sortie
