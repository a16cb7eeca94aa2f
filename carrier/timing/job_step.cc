#include "carrier/timing/job_step.h"

#include <algorithm>

namespace sortie {
namespace {

using timing::TimedStep;

timing::Activity activity_in(const plan::Graph& graph, TimedStep::Kind kind, int id) {
  switch (kind) {
    case TimedStep::COMPUTE:
    case TimedStep::WEIGHT_GRADIENT:
      // The node that ends a step only waits.
      if (graph.nodes(id).role() == plan::Node::REPORT) return timing::WAITING;
      return activity_of(graph.nodes(id));
    case TimedStep::COLLECTIVE:
      return timing::COLLECTIVES;
    case TimedStep::REDUCTION:
      return timing::REDUCTION;
    case TimedStep::SEND:
    case TimedStep::RECEIVE:
      return timing::TRANSFERS;
    default:
      return timing::WAITING;
  }
}

void add_last_span_to_its_firing(RankStep& rank, int64_t free_since) {
  const size_t last = rank.spans.size() - 1;
  const RankStep::Span& span = rank.spans[last];
  if (const std::optional<int> place = rank.find(span.id, span.index)) {
    rank.firings[*place].end = span.end;
    rank.firings[*place].last_span = last;
    return;
  }
  std::vector<int>& places = rank.places[span.id];
  if (span.index >= std::ssize(places)) places.resize(span.index + 1, -1);
  places[span.index] = static_cast<int>(rank.firings.size());
  rank.firings.push_back(
      {span.id, span.index, span.begin, span.end, span.begin - free_since, last, last});
}

}  // namespace

std::optional<int> RankStep::find(int node, int index) const {
  if (index >= std::ssize(places[node]) || places[node][index] < 0) return std::nullopt;
  return places[node][index];
}

int64_t JobStep::begin() const {
  return std::ranges::min_element(ranks, {}, &RankStep::begin)->begin;
}

timing::Activity activity_of(const plan::Node& node) {
  switch (node.role()) {
    case plan::Node::LOAD:
      return timing::INPUT;
    case plan::Node::BACKWARD:
      return timing::BACKWARD;
    case plan::Node::WEIGHT:
      return timing::WEIGHT_GRADIENT;
    case plan::Node::LR:
    case plan::Node::OPTIMIZE:
      return timing::OPTIMIZER;
    case plan::Node::FETCH:
    case plan::Node::REPORT:
      return timing::OUTPUT;
    default:
      if (node.type() == Task::SOURCE) return timing::INPUT;
      return node.type() == Task::SINK ? timing::OUTPUT : timing::FORWARD;
  }
}

RankStep read_rank_step(const plan::Graph& graph, const TimedStep& step) {
  const int last = step.times_size() - 1;
  RankStep rank{.begin = step.origin(),
                .end = step.origin() + step.times(last),
                .rows = step.rows(),
                .without_core = step.without_core(),
                .sent = {step.sent().begin(), step.sent().end()},
                .places = std::vector<std::vector<int>>(graph.nodes_size())};
  int64_t free_since = rank.begin;
  for (int mark = 0; mark < last; ++mark) {
    if (step.kinds(mark) == TimedStep::IDLE) continue;
    const RankStep::Span& span = rank.spans.emplace_back(
        RankStep::Span{.begin = step.origin() + step.times(mark),
                       .end = step.origin() + step.times(mark + 1),
                       .kind = step.kinds(mark),
                       .activity = activity_in(graph, step.kinds(mark), step.ids(mark)),
                       .id = step.ids(mark),
                       .index = step.indices(mark),
                       .task = step.tasks(mark)});
    if (span.is_transfer()) continue;
    add_last_span_to_its_firing(rank, free_since);
    free_since = span.end;
  }
  return rank;
}

}  // namespace sortie
