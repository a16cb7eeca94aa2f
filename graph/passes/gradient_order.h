#pragma once

#include <compare>
#include <map>
#include <vector>

#include "sortie/plan.pb.h"

namespace sortie {

// When a stage's gradients are complete.
struct GradientOrder {
  // Just before instruction `index` of a node's last firing, which is at `entry` of its lane.
  struct Moment {
    int entry = 0;
    int node = 0;
    int index = 0;
    auto operator<=>(const Moment&) const = default;
  };

  GradientOrder(const plan::Graph& graph, int stage) {
    const auto& order = graph.lanes(stage).order();
    std::vector<int> fired(graph.nodes_size());
    for (int at = 0; at < order.size(); ++at) {
      if (order[at].kind() != plan::Lane::Entry::FIRE) continue;
      const int id = order[at].id();
      const plan::Node& node = graph.nodes(id);
      if (++fired[id] < node.firings()) continue;
      if (node.role() == plan::Node::OPTIMIZE) optimize = id;
      for (int i = 0; i < node.instructions_size(); ++i) {
        if (!node.instructions(i).weight_gradient()) continue;
        const plan::Value& gradient = graph.values(node.instructions(i).outputs(0));
        completed[graph.storages(gradient.storage()).param()] = {at, id, i + 1};
      }
    }
  }

  std::map<int, Moment> completed;  // by parameter
  int optimize = -1;                // the node that needs them all
};

}  // namespace sortie
