#include "proto/views.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "proto/optimizers.h"
#include "proto/sparse.h"

namespace sortie {

Attributes attributes_of(const google::protobuf::RepeatedPtrField<Attr>& attrs) {
  Attributes attributes;
  for (const Attr& attr : attrs) {
    if (attr.has_f()) attributes.set(attr.name(), attr.f());
    if (attr.has_i()) attributes.set(attr.name(), attr.i());
    if (attr.has_s()) attributes.set(attr.name(), attr.s());
    if (attr.has_b()) attributes.set(attr.name(), attr.b());
  }
  return attributes;
}

void set_attributes(google::protobuf::RepeatedPtrField<Attr>& attrs, const Attributes& attributes) {
  for (const auto& [name, value] : attributes.entries()) {
    Attr& attr = *attrs.Add();
    attr.set_name(name);
    if (const auto* number = std::get_if<double>(&value)) attr.set_f(*number);
    if (const auto* integer = std::get_if<int64_t>(&value)) attr.set_i(*integer);
    if (const auto* text = std::get_if<std::string>(&value)) attr.set_s(*text);
    if (const auto* flag = std::get_if<bool>(&value)) attr.set_b(*flag);
  }
}

RankMesh mesh_of(const plan::Plan& plan) {
  const Mesh& mesh = plan.mesh();
  std::array<Axis, 4> order = kAxes;
  std::ranges::sort(order, {}, [&](Axis axis) {
    return std::find(mesh.order().begin(), mesh.order().end(), name_of(axis)) -
           mesh.order().begin();
  });
  return RankMesh({mesh.dp(), mesh.pp(), mesh.sharding(), mesh.mp()}, order);
}

int state_per_element(const Optimizer& optimizer) {
  if (is_adamw(optimizer)) return 2;
  return optimizer.name() == "sgd" && optimizer.momentum() == 0 ? 0 : 1;
}

StageBytes planned_bytes(const plan::Plan& plan, int stage) {
  constexpr int64_t kElement = sizeof(float);
  StageBytes bytes{.weights = plan.stages(stage).elements() * kElement,
                   .gradients = plan.stages(stage).trained_elements() * kElement};
  bytes.optimizer_state =
      bytes.gradients * state_per_element(plan.optimizer()) / plan.mesh().sharding();
  if (plan.optimizer().has_average()) bytes.optimizer_state += bytes.gradients;
  if (plan.has_tables()) bytes.optimizer_state = 0;
  const TableBytes tables = table_bytes(plan, stage);
  bytes.weights += tables.weights;
  bytes.gradients += tables.gradients + tables.exchange;
  bytes.optimizer_state += tables.optimizer_state;
  for (const plan::Graph& graph : plan.graphs()) {
    bytes.activations = std::max(bytes.activations, graph.lanes(stage).arena_bytes());
  }
  return bytes;
}

std::vector<int> ring_members(const plan::Ring& ring, const RankMesh& mesh, int rank) {
  const Coordinates own = mesh.coordinates_of(rank);
  std::vector<int> members;
  if (std::ranges::count(ring.stages(), own.pp) == 0) return members;
  const auto along = [&](Axis axis, bool spans) {
    return spans ? std::pair(0, mesh.degrees()[axis]) : std::pair(own[axis], own[axis] + 1);
  };
  const auto [first_dp, end_dp] = along(Axis::kDp, ring.spans_dp());
  const auto [first_sharding, end_sharding] = along(Axis::kSharding, ring.spans_sharding());
  const auto [first_mp, end_mp] = along(Axis::kMp, ring.spans_mp());
  for (const int stage : ring.stages()) {
    for (int dp = first_dp; dp < end_dp; ++dp) {
      for (int sharding = first_sharding; sharding < end_sharding; ++sharding) {
        for (int mp = first_mp; mp < end_mp; ++mp) {
          members.push_back(mesh.rank_of({dp, stage, sharding, mp}));
        }
      }
    }
  }
  return members;
}

InterceptorIds::InterceptorIds(const plan::Plan& plan) : mesh_(mesh_of(plan)) {
  for (const plan::Graph& graph : plan.graphs()) {
    for (const plan::Node& node : graph.nodes()) {
      per_rank_ = std::max(per_rank_, node.position() + 1);
    }
  }
}

int InterceptorIds::rank_of(const plan::Node& node, int rank) const {
  return mesh_.moved(rank, Axis::kPp, node.stage());
}

int InterceptorIds::id_of(const plan::Node& node, int rank) const {
  return rank_of(node, rank) * per_rank_ + node.position();
}

std::string InterceptorIds::describe(const plan::Node& node, int rank) const {
  return fmt::format("{} ({} on rank {})", id_of(node, rank), printable(node.name()),
                     rank_of(node, rank));
}

}  // namespace sortie
