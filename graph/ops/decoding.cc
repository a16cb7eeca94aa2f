// From a model's rows to its next tokens. These operators have no gradient.
#include <fmt/core.h>

#include <cmath>

#include "base/random.h"
#include "graph/ops/op.h"

namespace sortie {
namespace {

constexpr int64_t kMostHistory = int64_t{1} << 48;

void expect_index_per_row(std::string_view role, const TensorType& found) {
  const TensorType wanted{DType::kI64, {kBatch}};
  expect(found == wanted, role, found, "be " + to_string(wanted));
}

std::vector<TensorType> take_rows_shapes(Types in, const Attributes& /*attributes*/) {
  expect(has_rows(in[0].shape), "x", in[0],
         "have a shape that starts with -1; the operator \"embedding\" takes rows of a table");
  expect_index_per_row("indices", in[1]);
  return {in[0]};
}

void lower_take_rows(Lowering& l) {
  l.emit(
      {.type = "take_rows", .inputs = l.inputs(), .outputs = {l.output(l.split_of(l.input(0)))}});
}

void expect_logits(const TensorType& found) {
  expect_dtype("logits", found, DType::kF32);
  expect(found.shape.rank() == 2 && has_rows(found.shape), "logits", found,
         "have shape [-1, tokens]");
}

std::vector<TensorType> penalize_shapes(Types in, const Attributes& attributes) {
  expect_logits(in[0]);
  expect_index_per_row("picks", in[1]);
  expect_index_per_row("ids", in[2]);
  expect_index_per_row("lanes", in[3]);
  expect_index_per_row("positions", in[4]);
  const double penalty = attributes.number("penalty");
  if (penalty <= 0 || !std::isfinite(penalty)) {
    throw InputError(
        fmt::format("attribute \"penalty\" is {}, but must be a positive number", penalty));
  }
  if (positive_integer(attributes, "lanes") >
      kMostHistory / positive_integer(attributes, "length")) {
    throw InputError("so many lanes of that length are too large for any machine");
  }
  return {in[0]};
}

// Every rank keeps all ids, and penalizes the tokens whose logits it has.
void lower_penalize(Lowering& l) {
  if (l.training())
    throw InputError("it keeps earlier ids, so it needs a job without an optimizer");
  const ir::ValueId lanes = l.input(3);
  const ir::ValueId positions = l.input(4);
  // The axes of the cache of keys and values, whose lanes and positions these are.
  const Shape shape{l.attributes().integer("lanes"), 1, 1, l.attributes().integer("length"), 1};
  const ir::ValueId history = l.state("history", {DType::kI64, shape});
  l.emit({.type = "history_store", .inputs = {lanes, positions, l.input(2)}, .outputs = {history}});
  const auto picked = [&](std::string_view what, ir::ValueId column) {
    const ir::ValueId rows = l.temporary(what, {DType::kI64, {kBatch}});
    l.emit({.type = "take_rows", .inputs = {column, l.input(1)}, .outputs = {rows}});
    return rows;
  };
  l.emit({.type = "penalize_repeats",
          .inputs = {picked("lanes", lanes), picked("positions", positions), l.input(0), history},
          .outputs = {l.output(l.split_of(l.input(0)))},
          .attributes = {{"penalty", l.attributes().number("penalty")}}});
}

struct Sampling {
  explicit Sampling(const Attributes& attributes)
      : temperature(attributes.number("temperature", 1)),
        top_k(attributes.integer("top_k", 0)),
        top_p(probability(attributes, "top_p", 1)) {
    if (temperature < 0 || !std::isfinite(temperature)) {
      throw InputError(
          fmt::format("attribute \"temperature\" is {}, but must be a positive number, or 0 for "
                      "the likeliest token",
                      temperature));
    }
    if (top_k < 0) {
      throw InputError(fmt::format(
          "attribute \"top_k\" is {}, but must be positive, or 0 for all tokens", top_k));
    }
  }

  double temperature;
  int64_t top_k;
  double top_p;
};

std::vector<TensorType> sample_shapes(Types in, const Attributes& attributes) {
  const Sampling checked(attributes);
  expect_logits(in[0]);
  expect_index_per_row("streams", in[1]);
  expect_index_per_row("positions", in[2]);
  return {in[1]};
}

// Ranks that share the tokens exchange two numbers per row, never the logits.
void lower_greedy(Lowering& l) {
  const Split& split = l.split_of(l.input(0));
  const bool by_tokens = !split.replicated() && split.groups == 1;
  const ir::ValueId peaks = l.temporary(
      "peaks", {DType::kF64, {kBatch, by_tokens ? 2 * l.mp() : 2}}, by_tokens ? Split{1} : Split{});
  l.emit({.type = "logit_peak",
          .inputs = {by_tokens ? l.input(0) : l.whole(l.input(0))},
          .outputs = {peaks}});
  l.emit({.type = "highest_peak", .inputs = {l.whole(peaks)}, .outputs = {l.output()}});
}

void lower_sample(Lowering& l) {
  const Sampling sampling(l.attributes());
  if (sampling.temperature == 0) return lower_greedy(l);
  l.emit({.type = "sample",
          .inputs = {l.whole(l.input(0)), l.input(1), l.input(2)},
          .outputs = {l.output()},
          .attributes = {{"temperature", sampling.temperature},
                         {"top_k", sampling.top_k},
                         {"top_p", sampling.top_p},
                         {"key", static_cast<int64_t>(random_key(l.seed(), "sample"))}}});
}

}  // namespace

std::vector<OpDefinition> decoding_ops() {
  return {
      {.name = "take_rows",
       .inputs = {"x", "indices"},
       .shapes = take_rows_shapes,
       .lower = lower_take_rows},
      {.name = "penalize_repeats",
       .inputs = {"logits", "picks", "ids", "lanes", "positions"},
       .attributes = {"penalty", "lanes", "length"},
       .shapes = penalize_shapes,
       .lower = lower_penalize},
      {.name = "sample",
       .inputs = {"logits", "streams", "positions"},
       .attributes = {"temperature", "top_k", "top_p"},
       .shapes = sample_shapes,
       .lower = lower_sample},
  };
}

}  // namespace sortie
