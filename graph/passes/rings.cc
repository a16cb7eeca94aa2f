#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/totals.h"
#include "graph/passes/plan_passes.h"
#include "proto/sparse.h"
#include "proto/views.h"

namespace sortie {
namespace {

struct Members {
  std::vector<int> stages;
  bool spans_dp = false;
  bool spans_sharding = false;
  bool spans_mp = false;
  bool link = false;
};

int find_or_add(plan::Plan& plan, const std::string& name, const Members& members) {
  for (int i = 0; i < plan.rings_size(); ++i) {
    if (plan.rings(i).name() == name) return i;
  }
  plan::Ring& ring = *plan.add_rings();
  ring.set_name(name);
  ring.mutable_stages()->Assign(members.stages.begin(), members.stages.end());
  ring.set_spans_dp(members.spans_dp);
  ring.set_spans_sharding(members.spans_sharding);
  ring.set_spans_mp(members.spans_mp);
  ring.set_link(members.link);
  return plan.rings_size() - 1;
}

int64_t collective_bytes(const plan::Plan& plan, const plan::Graph& graph, const plan::Node& node,
                         const plan::Instruction& instruction) {
  switch (instruction.kind()) {
    case plan::Instruction::REDUCE_BUCKET:
      return plan.stages(node.stage()).buckets(instruction.index()).elements() *
             static_cast<int64_t>(sizeof(float)) /
             (plan.rings(instruction.ring()).spans_sharding() ? 1 : plan.mesh().sharding());
    case plan::Instruction::EXCHANGE_ROWS:
      return exchange_bytes(plan, plan.params(instruction.index()));
    case plan::Instruction::GATHER_WEIGHTS:  // the buckets that were scattered on this ring
      return 0;
    case plan::Instruction::GATHER_TOTALS:
      return int64_t{mesh_of(plan).size()} * totals::size(plan.losses_size()) *
             static_cast<int64_t>(sizeof(double));
    case plan::Instruction::BROADCAST:  // the rows go first
      return std::max<int64_t>(bytes_of(plan, graph.values(instruction.inputs(0))),
                               sizeof(int64_t));
    default:
      return bytes_of(plan, graph.values(instruction.inputs(0)));
  }
}

}  // namespace

int link_ring(plan::Plan& plan, int from_stage, int to_stage) {
  return find_or_add(plan, fmt::format("stage {} to {}", from_stage, to_stage),
                     {.stages = {from_stage, to_stage}, .link = true});
}

int mp_ring(plan::Plan& plan, int stage) {
  return find_or_add(plan, fmt::format("mp of stage {}", stage),
                     {.stages = {stage}, .spans_mp = true});
}

std::optional<int> dp_ring(plan::Plan& plan, const std::vector<int>& stages) {
  if (plan.mesh().dp() == 1 && stages.size() == 1) return std::nullopt;
  std::string name = stages.size() == 1 ? "dp of stage" : "weights tied across stages";
  for (const int stage : stages) name += fmt::format(" {}", stage);
  return find_or_add(plan, name, {.stages = stages, .spans_dp = true});
}

std::optional<int> sharding_ring(plan::Plan& plan, int stage) {
  if (plan.mesh().sharding() == 1) return std::nullopt;
  return find_or_add(plan, fmt::format("sharding of stage {}", stage),
                     {.stages = {stage}, .spans_sharding = true});
}

std::optional<int> replica_ring(plan::Plan& plan, int stage) {
  if (plan.mesh().sharding() == 1) return dp_ring(plan, {stage});
  if (plan.mesh().dp() == 1) return sharding_ring(plan, stage);
  return find_or_add(plan, fmt::format("replicas of stage {}", stage),
                     {.stages = {stage}, .spans_dp = true, .spans_sharding = true});
}

std::optional<int> copies_ring(plan::Plan& plan, const std::vector<int>& stages) {
  if (plan.mesh().sharding() == 1) return dp_ring(plan, stages);
  if (stages.size() == 1) return replica_ring(plan, stages[0]);
  std::string name = "replicas of stages";
  for (const int stage : stages) name += fmt::format(" {}", stage);
  return find_or_add(plan, name, {.stages = stages, .spans_dp = true, .spans_sharding = true});
}

// Not the replica ring, on which a W that runs early may start a bucket at any time.
std::optional<int> delay_ring(plan::Plan& plan, int stage) {
  if (replicas_of(plan) == 1) return std::nullopt;
  return find_or_add(plan, fmt::format("delayed rows of stage {}", stage),
                     {.stages = {stage}, .spans_dp = true, .spans_sharding = true});
}

std::optional<int> world_ring(plan::Plan& plan) {
  if (mesh_of(plan).size() == 1) return std::nullopt;
  std::vector<int> stages(plan.mesh().pp());
  std::iota(stages.begin(), stages.end(), 0);
  return find_or_add(
      plan, "world",
      {.stages = stages, .spans_dp = true, .spans_sharding = true, .spans_mp = true});
}

void size_rings(plan::Plan& plan) {
  for (const plan::Graph& graph : plan.graphs()) {
    std::vector<int64_t> bytes(plan.rings_size());
    for (const plan::Edge& edge : graph.edges()) {
      if (!edge.has_ring()) continue;
      for (const plan::Edge::Cargo& cargo : edge.cargo()) {
        const plan::Value& value = graph.values(cargo.source());
        bytes[edge.ring()] += bytes_of(plan, value) * graph.storages(value.storage()).slots();
      }
    }
    for (const plan::Node& node : graph.nodes()) {
      for (const plan::Instruction& instruction : node.instructions()) {
        if (!instruction.has_ring()) continue;
        int64_t& most = bytes[instruction.ring()];
        most = std::max(most, collective_bytes(plan, graph, node, instruction));
      }
    }
    for (int i = 0; i < plan.rings_size(); ++i) {
      plan.mutable_rings(i)->set_bytes(std::max(plan.rings(i).bytes(), bytes[i]));
    }
  }
}

}  // namespace sortie
