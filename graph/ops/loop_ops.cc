#include "graph/ops/loop_ops.h"

namespace sortie {
namespace {

std::vector<TensorType> first_shapes(Types in, const Attributes& /*attributes*/) {
  return {in[0]};
}

std::vector<TensorType> next_shapes(Types in, const Attributes& attributes) {
  expect(in[0] == in[1], "next", in[0], "have the dtype and shape of the carry's first value");
  if (!attributes.flag("last")) return {};
  return {in[0]};
}

std::vector<TensorType> until_shapes(Types in, const Attributes& /*attributes*/) {
  expect_dtype("until", in[0], DType::kBool);
  expect(with_rows(in[0].shape, 1).elements() == 1, "until", in[0],
         "have one element for each row, or one in all");
  return {};
}

// The cond picks rows on the host, so it takes and gives whole tensors.
void lower_copy(Lowering& l) {
  l.emit(
      {.kind = ir::Op::Kind::kKeep, .inputs = {l.whole(l.input(0))}, .attributes = l.attributes()});
  if (l.output_count() == 0) return;
  l.emit({.kind = ir::Op::Kind::kRecall, .outputs = {l.output()}, .attributes = l.attributes()});
}

}  // namespace

const OpDefinition& first_op() {
  static const OpDefinition kFirst{
      .name = "first", .inputs = {"first"}, .shapes = first_shapes, .lower = lower_copy};
  return kFirst;
}

const OpDefinition& next_op() {
  static const OpDefinition kNext{
      .name = "next", .inputs = {"next", "name"}, .shapes = next_shapes, .lower = lower_copy};
  return kNext;
}

const OpDefinition& until_op() {
  static const OpDefinition kUntil{
      .name = "until", .inputs = {"until"}, .shapes = until_shapes, .lower = lower_copy};
  return kUntil;
}

}  // namespace sortie
