#include "graph/passes/loops/loops.h"

namespace sortie {

// Makes the graph of a model that decodes a loop, whose cond serves the prompts.
void add_decoding_loop(Build& build, GraphDraft& graph) {
  if (!build.job.has_generation()) return;
  plan::Plan& plan = build.plan;
  ir::Program& program = graph.program;
  const ir::ValueId chosen = program.fetches.at(0).value;
  program.fetches.clear();

  const int task = program.order[0];
  Cond cond{.task = task,
            .stage = program.tasks[task].stage,
            .attributes = {{"lanes", build.job.generation().max_sequences()}}};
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
  chunk_by_stage(program, cond.stage);
  graph.name = cond.loop.name();
  graph.cond = std::move(cond);
}

}  // namespace sortie
