#include "proto/views.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"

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
  if (optimizer.name() == "adamw") return 2;
  return optimizer.name() == "sgd" && optimizer.momentum() == 0 ? 0 : 1;
}

StageBytes planned_bytes(const plan::Plan& plan, int stage) {
  constexpr int64_t kElement = sizeof(float);
  StageBytes bytes{.weights = plan.stages(stage).elements() * kElement,
                   .gradients = plan.stages(stage).trained_elements() * kElement};
  bytes.optimizer_state = bytes.gradients * state_per_element(plan.optimizer());
  for (const plan::Graph& graph : plan.graphs()) {
    bytes.activations = std::max(bytes.activations, graph.lanes(stage).arena_bytes());
  }
  return bytes;
}

std::vector<int> ring_members(const plan::Ring& ring, const RankMesh& mesh, int rank) {
  const Coordinates own = mesh.coordinates_of(rank);
  std::vector<int> members;
  if (std::ranges::count(ring.stages(), own.pp) == 0) return members;
  const Range dps = ring.spans_dp() ? Range{0, mesh.degrees().dp} : Range{own.dp, 1};
  const Range mps = ring.spans_mp() ? Range{0, mesh.degrees().mp} : Range{own.mp, 1};
  for (const int stage : ring.stages()) {
    for (auto dp = static_cast<int>(dps.begin); dp < dps.end(); ++dp) {
      for (auto mp = static_cast<int>(mps.begin); mp < mps.end(); ++mp) {
        members.push_back(mesh.rank_of({dp, stage, own.sharding, mp}));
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
