#include "graph/ops/lowering.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/random.h"
#include "base/totals.h"
#include "graph/ops/gradient.h"

namespace sortie {
namespace {

using Kind = ir::Op::Kind;

template <Kind kKind>
void gradient_by(Gradient& g) {
  g.compute(0, {.kind = kKind, .inputs = {g.of_output()}});
}

}  // namespace

ir::Placement sharded(Split split, const Shape& shape, int mp) {
  if (split.replicated() || mp == 1) return {};
  const int64_t extent = shape[split.axis] / split.groups;
  if (extent % split.unit == 0 && extent / split.unit % mp == 0) split.unit = extent / mp;
  return ir::Placement::split(group::kShards, split);
}

int64_t Lowering::random_key() const {
  return static_cast<int64_t>(sortie::random_key(scope_.seed, (*this)[origin_.outputs[0]].name));
}

ir::ValueId Lowering::output(const Split& split, int index) {
  ir::Value& value = program_.values[origin_.outputs[index]];
  value.placement = sharded(split, value.type.shape, mp());
  return origin_.outputs[index];
}

ir::ValueId Lowering::temporary(std::string_view what, const TensorType& type, const Split& split) {
  const auto is_variable = [&](ir::ValueId id) { return (*this)[id].variable_rows; };
  // What an op on sequences makes for each row, it makes for each position.
  std::optional<int> lengths;
  for (const ir::ValueId id : origin_.inputs) {
    if (!lengths && has_rows(type.shape)) lengths = (*this)[id].lengths;
  }
  return program_.add({.name = fmt::format("{}({})", what, (*this)[origin_.outputs[0]].name),
                       .type = type,
                       .placement = sharded(split, type.shape, mp()),
                       .variable_rows = std::ranges::any_of(origin_.inputs, is_variable),
                       .lengths = lengths});
}

ir::ValueId Lowering::state(std::string_view what, const TensorType& type, const Split& split) {
  const ir::ValueId id = temporary(what, type, split);
  program_.values[id].variable_rows = false;
  program_.values[id].is_state = true;
  return id;
}

ir::ValueId Lowering::partial() {
  const ir::ValueId id = temporary("partial", output_type());
  program_.values[id].placement.partial = group::kShards;
  return id;
}

ir::ValueId Lowering::copy_of(ir::ValueId id, std::string_view what) {
  const ir::Value& from = (*this)[id];
  return program_.add({.name = fmt::format("{}({})", what, from.name),
                       .type = from.type,
                       .placement = from.placement,
                       .variable_rows = from.variable_rows,
                       .lengths = from.lengths});
}

ir::ValueId Lowering::as(ir::ValueId id, DType dtype) {
  if ((*this)[id].type.dtype == dtype) return id;
  const ir::ValueId cast = copy_of(id, name_of(dtype));
  program_.values[cast].type.dtype = dtype;
  emit({.type = "cast", .inputs = {id}, .outputs = {cast}});
  return cast;
}

void Lowering::reshard(ir::ValueId from, ir::ValueId to) {
  emit({.kind = Kind::kReshard,
        .inputs = {from},
        .outputs = {to},
        .gradient = gradient_by<Kind::kReshard>});
}

ir::ValueId Lowering::resharded(ir::ValueId id, std::string_view what,
                                const ir::Placement& placement) {
  const ir::ValueId to = copy_of(id, what);
  program_.values[to].placement = placement;
  reshard(id, to);
  return to;
}

ir::ValueId Lowering::whole(ir::ValueId id) {
  if (split_of(id).replicated()) return id;
  const auto [entry, fresh] = scope_.gathered.try_emplace(id);
  if (fresh) entry->second = resharded(id, "whole", {});
  return entry->second;
}

// By way of the whole, which the task's other ops may need too.
ir::ValueId Lowering::cut(ir::ValueId id, const Split& split) {
  const ir::Placement wanted = sharded(split, (*this)[id].type.shape, mp());
  if ((*this)[id].placement == wanted) return id;
  return wanted == ir::Placement() ? whole(id) : resharded(whole(id), "shard", wanted);
}

ir::ValueId Lowering::shared(ir::ValueId id) {
  const auto [entry, fresh] = scope_.shared.try_emplace(id);
  if (fresh) entry->second = resharded(whole(id), "shared", {.shared = group::kShards});
  return entry->second;
}

void Lowering::view(ir::ValueId from, ir::ValueId to) {
  const bool lasts = scope_.may_view && (*this)[from].kind != ir::Value::Kind::kParam;
  emit({.kind = lasts ? Kind::kView : Kind::kKernel,
        .type = "copy",
        .inputs = {from},
        .outputs = {to},
        .gradient = gradient_by<Kind::kView>});
}

void Lowering::add_to_loss(ir::Op op) {
  op.outputs = {program_.add({.name = (*this)[origin_.outputs[0]].name,
                              .type = {DType::kF64, {2}},
                              .placement = {.partial = group::kReplicas},
                              .kind = ir::Value::Kind::kTotal,
                              .index = totals::loss_sum(origin_.loss)})};
  op.accumulate = true;
  op.loss = origin_.loss;
  emit(std::move(op));
}

}  // namespace sortie
