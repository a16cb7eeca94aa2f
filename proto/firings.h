// Which firings an edge makes wait for which.
#pragma once

#include <optional>

#include "sortie/plan.pb.h"

namespace sortie {

// The firing that finishes the token which firing `index` of the consumer is the first to read.
inline std::optional<int> producing_firing(const plan::Graph& graph, const plan::Edge& edge,
                                           int index) {
  const int firings_per_token = graph.nodes(edge.to()).reply_up_per_steps();
  if (index % firings_per_token != 0) return std::nullopt;
  return (index / firings_per_token + 1) * graph.nodes(edge.from()).send_down_per_steps() - 1;
}

// The firing that frees the slot which firing `index` of the producer is the first to write.
inline std::optional<int> releasing_firing(const plan::Graph& graph, const plan::Edge& edge,
                                           int index) {
  const int firings_per_token = graph.nodes(edge.from()).send_down_per_steps();
  const int token = index / firings_per_token - edge.buffer();
  if (index % firings_per_token != 0 || token < 0) return std::nullopt;
  return (token + 1) * graph.nodes(edge.to()).reply_up_per_steps() - 1;
}

}  // namespace sortie
