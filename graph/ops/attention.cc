#include <fmt/core.h>

#include <cmath>

#include "base/text.h"
#include "graph/ops/op.h"

namespace sortie {
namespace {

constexpr int kFeatureAxis = 2;

// How many of q, k and v each input holds.
int64_t fused_parts(size_t inputs) {
  return inputs == 1 ? 3 : 1;
}

std::vector<TensorType> shapes(Types in, const Attributes& attributes) {
  if (in.size() == 2) throw InputError("it takes either one fused qkv, or q, k and v");
  const int64_t heads = attributes.integer("heads");
  attributes.number("scale", 1);
  probability(attributes, "dropout", 0);
  const std::string_view role = in.size() == 1 ? "qkv" : "q";
  const int64_t parts = fused_parts(in.size());
  expect_dtype(role, in[0], DType::kF32);
  expect(in[0].shape.rank() == 3 && has_rows(in[0].shape), role, in[0],
         "have shape [-1, length, features]");
  const int64_t features = in[0].shape.back();
  expect(heads > 0 && features % parts == 0 && features / parts % heads == 0, role, in[0],
         fmt::format("end in {} of equal width{}", counted(heads, "head"),
                     parts > 1 ? " for each of q, k and v" : ""));
  for (const TensorType& other : in) {
    expect(other == in[0], "k or v", other, "have the dtype and shape of q");
  }
  return {{DType::kF32, {kBatch, in[0].shape[1], features / parts}}};
}

void gradient(Gradient& g) {
  ir::Op op{.type = "causal_attention_grad",
            .inputs = {g.of_output(), g.output(0), g.output(1)},
            .attributes = g.attributes()};
  for (int i = 0; i < g.input_count(); ++i) {
    op.inputs.push_back(g.input(i));
    op.outputs.push_back(g.like(g.input(i)));
  }
  g.emit(op);
  for (int i = 0; i < g.input_count(); ++i) g.give(i, op.outputs[i]);
}

void lower(Lowering& l) {
  const Shape& shape = l.output_type().shape;
  const int64_t heads = l.attributes().integer("heads");
  const int64_t head_dim = shape.back() / heads;
  const bool by_heads = l.split_of(l.input(0)).axis == kFeatureAxis;
  if (by_heads && heads % l.mp() != 0) {
    throw InputError(
        fmt::format("{} cannot be shared evenly by mp {}. Choose an mp that divides {}",
                    counted(heads, "head"), l.mp(), heads));
  }
  const auto split = [&](int64_t groups, int64_t unit) {
    return by_heads ? Split{kFeatureAxis, groups, unit} : Split{};
  };
  std::vector<ir::ValueId> inputs(l.input_count());
  for (int i = 0; i < l.input_count(); ++i) {
    inputs[i] = l.cut(l.input(i), split(fused_parts(inputs.size()), head_dim));
  }
  const TensorType lse{DType::kF32, {kBatch, shape[1], heads}};
  const double usual_scale = 1 / std::sqrt(static_cast<double>(head_dim));
  l.emit({.type = "causal_attention",
          .inputs = inputs,
          .outputs = {l.output(split(1, head_dim)), l.temporary("lse", lse, split(1, 1))},
          .attributes = {{"head_dim", head_dim},
                         {"scale", l.attributes().number("scale", usual_scale)},
                         {"p", l.training() ? l.attributes().number("dropout", 0) : 0.0},
                         {"key", l.random_key()}},
          .gradient = gradient});
}

// The mask halves the two products, and the softmax between them costs about as much again.
double flops(Types /*inputs*/, Types out) {
  return 4.0 * static_cast<double>(out[0].shape.elements()) * static_cast<double>(out[0].shape[1]);
}

}  // namespace

OpDefinition attention_op() {
  return {.name = "causal_attention",
          .inputs = {"q", "k", "v"},
          .optional_inputs = 2,
          .attributes = {"heads", "scale", "dropout"},
          .shapes = shapes,
          .lower = lower,
          .flops = flops};
}

}  // namespace sortie
