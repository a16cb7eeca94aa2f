// Plays one step of a task graph in integer time, so that every rank gets the same result.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace sortie {

struct Dataflow {
  static constexpr int kUnbounded = std::numeric_limits<int>::max();

  struct Node {
    int stage = 0;
    int firings = 0;
    int firings_per_input = 1;
    int firings_per_output = 1;
    int64_t cost = 1;  // of a firing; at least 1
  };
  struct Edge {
    int from = 0;
    int to = 0;
    int buffer = kUnbounded;
  };
  struct Firing {
    int node = 0;
    int index = 0;
  };

  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::vector<std::vector<Firing>> wanted;  // each stage's order, to which every node keeps

  int tokens(const Edge& edge) const {
    return nodes[edge.from].firings / nodes[edge.from].firings_per_output;
  }
};

struct Timeline {
  // A node's next firing waits on `edge`: for a credit if the node is its producer.
  struct Wait {
    int node = 0;
    int edge = 0;
    int token = 0;
  };

  std::vector<std::vector<int64_t>> starts;          // by node and firing
  std::vector<std::vector<Dataflow::Firing>> order;  // by stage
  int64_t makespan = 0;
  bool reordered = false;   // some firing had to run before its wanted place
  std::vector<Wait> cycle;  // if no order exists; the rest is then incomplete
};

// Stages keep to their wanted order until all are stuck. Only then does the firing that they wait
// for run early.
Timeline simulate(const Dataflow& flow);

// Keeps to the wanted order, which must be possible, but fires one node at a time in the whole
// pipeline, on the last stage that can. Each micro-batch thus leaves before the next one enters.
Timeline simulate_serially(const Dataflow& flow);

// When the producer of `edge` finishes `token`.
int64_t sent_at(const Dataflow& flow, const Timeline& timeline, const Dataflow::Edge& edge,
                int token);

// When a token takes its slot, and when it leaves it.
struct Lifetime {
  int64_t begin = 0;
  int64_t end = 0;
};

// With this many slots or more, and token t in slot t % slots, no two live tokens meet.
int slots_for(const std::vector<Lifetime>& tokens);

// A buffer with which `edge` would have delayed no firing of the timeline. It is the smallest, if
// both ends take their tokens in order.
int slots_used(const Dataflow& flow, const Timeline& timeline, const Dataflow::Edge& edge);

}  // namespace sortie
