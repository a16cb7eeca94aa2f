// One timed step of all ranks, on rank 0's clock.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "sortie/plan.pb.h"
#include "sortie/timings.pb.h"

namespace sortie {

// Times are in nanoseconds.
struct RankStep {
  // A stretch in which the rank did one thing.
  struct Span {
    int64_t begin = 0;
    int64_t end = 0;
    timing::TimedStep::Kind kind = timing::TimedStep::IDLE;
    timing::Activity activity = timing::WAITING;
    int id = 0;     // the node, or the edge of a transfer
    int index = 0;  // the firing, or the token
    int task = -1;

    bool is_transfer() const { return activity == timing::TRANSFERS; }
  };
  // Only a firing that ran instructions. A W that ran ahead may overlap others.
  struct Firing {
    int node = 0;
    int index = 0;
    int64_t begin = 0;
    int64_t end = 0;
    int64_t idle_before = 0;  // since the rank last worked on a firing
    size_t first_span = 0;
    size_t last_span = 0;
  };

  int64_t begin = 0;
  int64_t end = 0;
  int64_t rows = 0;
  int64_t without_core = 0;
  std::vector<Span> spans;      // in order, without the idle ones
  std::vector<Firing> firings;  // in order
  std::vector<timing::TimedStep::Traffic> sent;
  std::vector<std::vector<int>> places;  // by node and index: in `firings`, or -1

  // The firing's place in `firings`.
  std::optional<int> find(int node, int index) const;
};

struct JobStep {
  int64_t step = 0;
  std::vector<RankStep> ranks;

  int64_t begin() const;
};

timing::Activity activity_of(const plan::Node& node);

// `step` must have marks.
RankStep read_rank_step(const plan::Graph& graph, const timing::TimedStep& step);

}  // namespace sortie
