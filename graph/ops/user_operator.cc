// A user's operator is opaque: it gets whole tensors, and gives replicated ones.
#include "graph/ops/op.h"

namespace sortie {
namespace {

void user_gradient(Gradient& g) {
  ir::Op op{.kind = ir::Op::Kind::kOperatorGradient,
            .type = g.definition().name,
            .attributes = g.attributes()};
  for (int i = 0; i < g.input_count(); ++i) {
    op.inputs.push_back(g.input(i));
    op.outputs.push_back(g.like(g.input(i)));
  }
  for (int i = 0; i < g.output_count(); ++i) op.inputs.push_back(g.output(i));
  for (int i = 0; i < g.output_count(); ++i) {
    op.inputs.push_back(g.of_output(i));
    if (op.inputs.back() != ir::kNoValue) continue;
    op.inputs.back() = g.like(g.output(i));
    g.emit({.type = "zeros", .inputs = {g.output(i)}, .outputs = {op.inputs.back()}});
  }
  g.emit(op);
  for (int i = 0; i < g.input_count(); ++i) g.give(i, op.outputs[i]);
}

void lower_user(Lowering& l) {
  const Operator& user = *l.definition().user;
  ir::Op op{.kind = ir::Op::Kind::kOperator, .type = user.name, .attributes = l.attributes()};
  if (user.gradient && !user.changes_rows) op.gradient = user_gradient;
  for (int i = 0; i < l.input_count(); ++i) op.inputs.push_back(l.whole(l.input(i)));
  for (int i = 0; i < l.output_count(); ++i) op.outputs.push_back(l.output({}, i));
  l.emit(std::move(op));
}

}  // namespace

OpDefinition user_op(const Operator& user) {
  return {.name = user.name, .shapes = user.shapes, .lower = lower_user, .user = &user};
}

}  // namespace sortie
