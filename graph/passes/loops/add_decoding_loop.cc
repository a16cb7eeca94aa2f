#include "graph/passes/loops/loops.h"
#include "graph/passes/plan_passes.h"
#include "graph/passes/program_passes.h"

namespace sortie {

void add_decoding_loop(plan::Plan& plan, ir::Program program, const Generation& generation,
                       Settings settings, const SourceMap& map) {
  if (!settings.micro_batches) settings.micro_batches = settings.schedule.chunks();
  derive_rates(program, settings, map);
  // Decoding takes as long as reading the weights does. For one row, FLOPs count just those.
  settings.batch_size = 1;
  place_tasks(program, settings, map);
  settings.batch_size =
      generation.chunk_tokens() * settings.degrees.replicas() * settings.micro_batches.value();
  split_over_mp(program, settings, false, map);
  const ir::ValueId chosen = program.fetches.at(0).value;
  program.fetches.clear();
  declare_program(plan, program, settings);

  const int task = program.order[0];
  Cond cond{.task = task,
            .stage = program.tasks[task].stage,
            .attributes = {{"lanes", generation.max_sequences()}}};
  cond.loop.set_name("generate");
  cond.loop.set_decodes(true);
  cond.loop.set_slots(plan.micro_batches());
  for (const ir::ValueId id : program.inputs) {
    program.values[id].kind = ir::Value::Kind::kComputed;
    ir::Op& recall = cond.recalls.emplace_back();
    recall = {.kind = ir::Op::Kind::kRecall, .outputs = {id}, .task = task};
    recall.shelf = add_shelf(plan, program.values[id], cond.stage, 1);
    cond.loop.add_carries()->set_current(recall.shelf);
  }
  ir::Op& keep = cond.keeps.emplace_back();
  keep = {.kind = ir::Op::Kind::kKeep, .inputs = {chosen}, .task = task};
  keep.shelf = add_shelf(plan, program.values[chosen], cond.stage, 1);
  cond.loop.mutable_carries(0)->set_next(keep.shelf);
  derive_loop(plan, std::move(program), std::move(cond));
}

}  // namespace sortie
