#include "graph/schedules/wanted_order.h"

#include <algorithm>

namespace sortie {
namespace {

// The heaviest firing takes this many ticks, so that a step's clock cannot overflow.
constexpr double kMostTicks = 1e6;

std::vector<Dataflow::Node> costed_nodes(const plan::Plan& plan, const plan::Graph& graph) {
  std::vector<double> flops;
  for (const plan::Node& node : graph.nodes()) {
    double forward = 0;
    for (const int task : node.tasks()) forward += static_cast<double>(plan.tasks(task).cost());
    const int passes = node.role() == plan::Node::BACKWARD ? 2 : node.role() == plan::Node::FORWARD;
    flops.push_back(passes * forward / node.run_per_steps());
  }
  const double ticks_per_flop = kMostTicks / std::ranges::max(flops);
  std::vector<Dataflow::Node> nodes;
  for (const plan::Node& node : graph.nodes()) {
    nodes.push_back({.stage = node.stage(),
                     .firings = node.firings(),
                     .firings_per_input = node.reply_up_per_steps(),
                     .firings_per_output = node.send_down_per_steps(),
                     .cost = 1 + static_cast<int64_t>(flops[nodes.size()] * ticks_per_flop)});
  }
  return nodes;
}

// Turns a schedule's actions into firings. A node that no action names, such as a source or lr,
// fires just before its stage needs it.
class Expander {
 public:
  Expander(const plan::Plan& plan, const plan::Graph& graph, Dataflow& flow)
      : flow_(flow),
        pipeline_{.stages = plan.mesh().pp(), .micro_batches = plan.micro_batches()},
        local_producers_(flow.nodes.size()),
        next_(flow.nodes.size()),
        optimizers_(pipeline_.stages, -1),
        sinks_(pipeline_.stages) {
    for (const Dataflow::Edge& edge : flow.edges) {
      if (flow.nodes[edge.from].stage != flow.nodes[edge.to].stage) continue;
      local_producers_[edge.to].push_back(edge.from);
    }
    for (int id = 0; id < graph.nodes_size(); ++id) file(id, graph.nodes(id));
  }

  const Pipeline& pipeline() const { return pipeline_; }

  void expand(int stage, const std::vector<Action>& actions) {
    std::vector<int> actions_left(pipeline_.micro_batches);
    for (const Action& action : actions) ++actions_left[action.micro_batch];
    int finished = 0;
    const auto optimize_finished = [&] {
      while (finished < pipeline_.micro_batches && actions_left[finished] == 0) ++finished;
      if (optimizers_[stage] >= 0) want(optimizers_[stage], finished);
    };
    for (const Action& action : actions) {
      for (const Dataflow::Firing& firing : firings_of(action)) want(firing.node, firing.index + 1);
      --actions_left[action.micro_batch];
      optimize_finished();
    }
    optimize_finished();
    want(sinks_[stage], 1);
  }

 private:
  void file(int id, const plan::Node& node) {
    if (node.role() == plan::Node::OPTIMIZE) optimizers_[node.stage()] = id;
    if (node.role() == plan::Node::REPORT) sinks_[node.stage()] = id;
    const bool backward = node.role() == plan::Node::BACKWARD;
    if (!backward && node.role() != plan::Node::FORWARD && node.role() != plan::Node::FETCH) return;
    if (node.chunk() >= pipeline_.chunks()) {
      pipeline_.stage_of_chunk.push_back(node.stage());
      chunks_.emplace_back();
    }
    (backward ? chunks_[node.chunk()].backward : chunks_[node.chunk()].forward).push_back(id);
  }

  // Nodes of other rates take their share of the micro-batch, interleaved in proportion.
  std::vector<Dataflow::Firing> firings_of(const Action& action) const {
    std::vector<Dataflow::Firing> firings;
    const Chunk& chunk = chunks_[action.chunk];
    if (action.kind == Action::kWeight) return firings;
    for (const int node : action.kind != Action::kForward ? chunk.backward : chunk.forward) {
      const auto before = [&](int64_t micro_batch) {
        return static_cast<int>(micro_batch * flow_.nodes[node].firings / pipeline_.micro_batches);
      };
      for (int i = before(action.micro_batch); i < before(action.micro_batch + 1); ++i) {
        firings.push_back({node, i});
      }
    }
    std::ranges::stable_sort(firings, [&](const Dataflow::Firing& a, const Dataflow::Firing& b) {
      return int64_t{a.index} * flow_.nodes[b.node].firings <
             int64_t{b.index} * flow_.nodes[a.node].firings;
    });
    return firings;
  }

  // Appends a node's firings up to `count`, each after those of its stage that it needs.
  void want(int id, int count) {
    const Dataflow::Node& node = flow_.nodes[id];
    for (int& index = next_[id]; index < count; ++index) {
      for (const int producer : local_producers_[id]) {
        want(producer,
             (index / node.firings_per_input + 1) * flow_.nodes[producer].firings_per_output);
      }
      flow_.wanted[node.stage].push_back({id, index});
    }
  }

  struct Chunk {
    std::vector<int> forward;
    std::vector<int> backward;
  };

  Dataflow& flow_;
  Pipeline pipeline_;
  std::vector<Chunk> chunks_;
  std::vector<std::vector<int>> local_producers_;
  std::vector<int> next_;
  std::vector<int> optimizers_;
  std::vector<int> sinks_;
};

}  // namespace

Dataflow schedule_graph(const plan::Plan& plan, const plan::Graph& graph,
                        const ScheduleChoice& schedule) {
  Dataflow flow{.nodes = costed_nodes(plan, graph)};
  for (const plan::Edge& edge : graph.edges()) {
    flow.edges.push_back(
        {edge.from(), edge.to(), edge.buffer() > 0 ? edge.buffer() : Dataflow::kUnbounded});
  }
  flow.wanted.resize(plan.mesh().pp());
  Expander expander(plan, graph, flow);
  const StageActions actions = actions_for(schedule, expander.pipeline());
  for (int stage = 0; stage < std::ssize(actions); ++stage) expander.expand(stage, actions[stage]);
  return flow;
}

}  // namespace sortie
