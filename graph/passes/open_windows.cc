#include <algorithm>

#include "graph/passes/build.h"

namespace sortie {
namespace {

using Entry = plan::Lane::Entry;

bool starts_reduction(const plan::Node& node) {
  return std::ranges::any_of(node.instructions(), &plan::Instruction::last_firing_only);
}

}  // namespace

// Says how early each W may run to fill a bubble.
// Only Ws write gradients, and they keep their order. So a W may run as soon as its I has.
void open_windows(Build& build) {
  plan::Plan& plan = build.plan;
  if (!plan.fill_bubbles()) return;
  plan::Graph& graph = *plan.mutable_graphs(0);
  std::vector<int> input_node(graph.nodes_size());  // of a W, the one node that feeds it
  for (const plan::Edge& edge : graph.edges()) input_node[edge.to()] = edge.from();

  std::vector<std::vector<int>> places(graph.nodes_size());
  std::vector<int> fired(graph.nodes_size());
  for (plan::Lane& lane : *graph.mutable_lanes()) {
    for (int at = 0; at < lane.order_size(); ++at) {
      Entry& entry = *lane.mutable_order(at);
      if (entry.kind() != Entry::FIRE) continue;
      const plan::Node& node = graph.nodes(entry.id());
      places[entry.id()].resize(node.firings());
      places[entry.id()][entry.index()] = at;
      if (node.role() != plan::Node::WEIGHT) continue;
      // Replicas decide alone when to fill, and must all start a collective at one place.
      if (++fired[entry.id()] == node.firings() && starts_reduction(node)) continue;
      entry.set_lead(at - places[input_node[entry.id()]][entry.index()] - 1);
    }
  }
}

}  // namespace sortie
