#include <fmt/core.h>

#include <unordered_map>

#include "graph/passes/program_passes.h"

namespace sortie {

void split_over_mp(ir::Program& program, const Settings& settings, bool training,
                   const SourceMap& map) {
  for (const ir::Param& param : program.params) {
    ir::Value& value = program.values[param.value];
    value.split = canonical_split(value.split, value.type.shape, settings.degrees.mp);
  }
  std::unordered_map<ir::ValueId, ir::Mention*> fetches;
  for (ir::Mention& fetch : program.fetches) fetches[fetch.value] = &fetch;

  for (const int id : program.order) {
    ir::Task& task = program.tasks[id];
    Lowering::Scope scope{.mp = settings.degrees.mp,
                          .training = training,
                          .seed = settings.seed,
                          .may_view = task.amplification.plain()};
    std::vector<ir::Op> lowered;
    for (const ir::Op& op : task.ops) {
      Lowering lowering(program, lowered, op, scope);
      try {
        op.definition->lower(lowering);
      } catch (const InputError& error) {
        map.fail(op.field, fmt::format("{}: {}.", describe(program, op), error.what()));
      }
      for (const ir::ValueId output : op.outputs) {
        if (fetches.contains(output)) fetches[output]->value = lowering.whole(output);
      }
    }
    task.ops = std::move(lowered);
  }
}

}  // namespace sortie
