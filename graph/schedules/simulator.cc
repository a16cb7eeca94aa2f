#include "graph/schedules/simulator.h"

#include <algorithm>
#include <optional>

namespace sortie {
namespace {

// When a node finishes the last of the `per_token` firings on `token`; nothing if it has not yet.
std::optional<int64_t> finished_with(const Dataflow& flow, const Timeline& timeline, int node,
                                     int per_token, int token) {
  const auto firing = static_cast<size_t>(token + 1) * per_token - 1;
  if (firing >= timeline.starts[node].size()) return std::nullopt;
  return timeline.starts[node][firing] + flow.nodes[node].cost;
}

std::optional<int64_t> sent(const Dataflow& flow, const Timeline& timeline,
                            const Dataflow::Edge& edge, int token) {
  return finished_with(flow, timeline, edge.from, flow.nodes[edge.from].firings_per_output, token);
}

std::optional<int64_t> released(const Dataflow& flow, const Timeline& timeline,
                                const Dataflow::Edge& edge, int token) {
  if (token < 0) return 0;
  return finished_with(flow, timeline, edge.to, flow.nodes[edge.to].firings_per_input, token);
}

class Simulation {
 public:
  explicit Simulation(const Dataflow& flow)
      : flow_(flow),
        edges_of_(flow.nodes.size()),
        heads_(flow.wanted.size()),
        free_at_(flow.wanted.size()) {
    timeline_.starts.resize(flow.nodes.size());
    timeline_.order.resize(flow.wanted.size());
    for (int edge = 0; edge < std::ssize(flow.edges); ++edge) {
      edges_of_[flow.edges[edge].from].push_back(edge);
      edges_of_[flow.edges[edge].to].push_back(edge);
    }
  }

  Timeline run() && {
    while (timeline_.cycle.empty()) {
      bool moved = false;
      std::optional<int> stuck;
      for (size_t stage = 0; stage < heads_.size(); ++stage) {
        std::optional<int> node = head(stage);
        for (; node && !fire(*node); node = head(stage)) moved = true;
        if (!stuck) stuck = node;
      }
      if (!stuck) break;
      if (!moved) unblock(*stuck);
    }
    return std::move(timeline_);
  }

  Timeline run_serially() && {
    for (size_t stage = heads_.size(); stage-- > 0;) {
      free_at_[stage] = timeline_.makespan;
      const std::optional<int> node = head(stage);
      if (node && !fire(*node)) stage = heads_.size();
    }
    return std::move(timeline_);
  }

 private:
  int fired(int node) const { return static_cast<int>(timeline_.starts[node].size()); }

  // The node that the stage wants to fire next.
  std::optional<int> head(size_t stage) {
    const std::vector<Dataflow::Firing>& wanted = flow_.wanted[stage];
    size_t& at = heads_[stage];
    while (at < wanted.size() && wanted[at].index < fired(wanted[at].node)) ++at;
    if (at == wanted.size()) return std::nullopt;
    return wanted[at].node;
  }

  // Fires the node, or says what keeps it from firing.
  std::optional<Timeline::Wait> fire(int id) {
    const Dataflow::Node& node = flow_.nodes[id];
    const int firing = fired(id);
    int64_t start = free_at_[node.stage];
    for (const int edge_id : edges_of_[id]) {
      const Dataflow::Edge& edge = flow_.edges[edge_id];
      const bool incoming = edge.to == id;
      const int token = incoming ? firing / node.firings_per_input
                                 : firing / node.firings_per_output - edge.buffer;
      const auto met = (incoming ? sent : released)(flow_, timeline_, edge, token);
      if (!met) return Timeline::Wait{id, edge_id, token};
      start = std::max(start, *met);
    }
    timeline_.starts[id].push_back(start);
    timeline_.order[node.stage].push_back({id, firing});
    free_at_[node.stage] = start + node.cost;
    timeline_.makespan = std::max(timeline_.makespan, start + node.cost);
    return std::nullopt;
  }

  // Follows the waits from `node` to one that can fire. Firing never disables another node, so
  // waits that come full circle prove that no order exists.
  void unblock(int node) {
    timeline_.reordered = true;
    std::vector<Timeline::Wait> chain;
    while (const auto wait = fire(node)) {
      chain.push_back(*wait);
      const Dataflow::Edge& edge = flow_.edges[wait->edge];
      node = edge.to == node ? edge.from : edge.to;
      const auto again = std::ranges::find(chain, node, &Timeline::Wait::node);
      if (again != chain.end()) return timeline_.cycle.assign(again, chain.end());
    }
  }

  const Dataflow& flow_;
  std::vector<std::vector<int>> edges_of_;
  std::vector<size_t> heads_;
  std::vector<int64_t> free_at_;
  Timeline timeline_;
};

}  // namespace

Timeline simulate(const Dataflow& flow) {
  return Simulation(flow).run();
}

Timeline simulate_serially(const Dataflow& flow) {
  return Simulation(flow).run_serially();
}

int64_t sent_at(const Dataflow& flow, const Timeline& timeline, const Dataflow::Edge& edge,
                int token) {
  return sent(flow, timeline, edge, token).value();
}

int slots_used(const Dataflow& flow, const Timeline& timeline, const Dataflow::Edge& edge) {
  int slots = 1;
  for (int token = 0; token < flow.tokens(edge); ++token) {
    const int64_t start =
        timeline.starts[edge.from][token * flow.nodes[edge.from].firings_per_output];
    while (released(flow, timeline, edge, token - slots).value() > start) ++slots;
  }
  return slots;
}

}  // namespace sortie
