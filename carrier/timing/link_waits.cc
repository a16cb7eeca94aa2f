#include "carrier/timing/link_waits.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "proto/firings.h"

namespace sortie {
namespace {

// A rank that was busy for most of the time since a send may have had the data for long.
constexpr double kLeastIdleShare = 0.5;

struct Place {
  int stage = 0;
  int firing = 0;  // in the rank's order
};

struct Cause {
  Place place;
  LinkWait wait;
};

class WaitFinder {
 public:
  WaitFinder(const plan::Graph& graph, const std::vector<const RankStep*>& stages)
      : graph_(graph), stages_(stages), crossing_(graph.nodes_size()), causes_(stages.size()) {
    for (int id = 0; id < graph.edges_size(); ++id) {
      const plan::Edge& edge = graph.edges(id);
      if (graph.nodes(edge.from()).stage() == graph.nodes(edge.to()).stage()) continue;
      crossing_[edge.from()].push_back(id);
      crossing_[edge.to()].push_back(id);
    }
  }

  std::vector<LinkWait> find() && {
    for (int stage = 0; stage < std::ssize(stages_); ++stage) {
      for (int firing = 0; firing < std::ssize(stages_[stage]->firings); ++firing) {
        causes_[stage].push_back(remote_cause({stage, firing}));
      }
    }
    mark_critical_path();
    std::vector<LinkWait> waits;
    for (const auto& causes : causes_) {
      for (const std::optional<Cause>& cause : causes) {
        if (cause) waits.push_back(cause->wait);
      }
    }
    return waits;
  }

 private:
  const RankStep::Firing& at(Place place) const {
    return stages_[place.stage]->firings[place.firing];
  }

  // The last of the firings on other stages that this one needs, if it had to wait for that.
  std::optional<Cause> remote_cause(Place place) const {
    const RankStep::Firing& firing = at(place);
    std::optional<Cause> last;
    for (const int id : crossing_[firing.node]) {
      const plan::Edge& edge = graph_.edges(id);
      const bool credit = edge.from() == firing.node;
      const int node = credit ? edge.to() : edge.from();
      const int stage = graph_.nodes(node).stage();
      const std::optional<int> index = credit ? releasing_firing(graph_, edge, firing.index)
                                              : producing_firing(graph_, edge, firing.index);
      const std::optional<int> other = index ? stages_[stage]->find(node, *index) : std::nullopt;
      // Where micro-batches run out of turn, the slot's last token may be another one.
      if (!other || (credit && at({stage, *other}).begin >= firing.begin)) continue;
      const int64_t since = std::max<int64_t>(0, firing.begin - at({stage, *other}).end);
      if (last && last->wait.nanoseconds <= since) continue;
      last = Cause{{stage, *other}, {id, credit, since, std::min(since, firing.idle_before)}};
    }
    const auto idle = static_cast<double>(firing.idle_before);
    if (last && idle < kLeastIdleShare * static_cast<double>(last->wait.nanoseconds)) last.reset();
    return last;
  }

  // Walks back from the step's last micro-batch, through whatever each firing waited for.
  void mark_critical_path() {
    std::optional<Place> place;
    for (int stage = 0; stage < std::ssize(stages_); ++stage) {
      for (int firing = 0; firing < std::ssize(stages_[stage]->firings); ++firing) {
        const plan::Node::Role role = graph_.nodes(at({stage, firing}).node).role();
        if (role == plan::Node::OPTIMIZE || role == plan::Node::REPORT) continue;
        if (!place || at({stage, firing}).end > at(*place).end) place = Place{stage, firing};
      }
    }
    while (place && place->firing >= 0) {
      std::optional<Cause>& cause = causes_[place->stage][place->firing];
      if (cause && std::exchange(cause->wait.critical, true)) break;  // clocks are not exact
      place = cause ? cause->place : Place{place->stage, place->firing - 1};
    }
  }

  const plan::Graph& graph_;
  const std::vector<const RankStep*>& stages_;
  std::vector<std::vector<int>> crossing_;                 // by node: its edges between stages
  std::vector<std::vector<std::optional<Cause>>> causes_;  // by place
};

}  // namespace

std::vector<LinkWait> find_link_waits(const plan::Graph& graph,
                                      const std::vector<const RankStep*>& stages) {
  return WaitFinder(graph, stages).find();
}

}  // namespace sortie
