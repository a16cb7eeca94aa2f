// The schedule "auto".
#include <algorithm>
#include <limits>
#include <random>
#include <utility>

#include "graph/schedules/greedy.h"
#include "graph/schedules/playback.h"
#include "graph/schedules/rules.h"

namespace sortie {
namespace {

// Effort is counted in actions played, never in time, so that every rank finds the same schedule.
constexpr int64_t kPolicyEffort = 1'500'000;
constexpr int64_t kPolishEffort = 1'000'000;
constexpr int64_t kMostMovesPerAction = 50;
constexpr int kLongestMove = 6;

using Score = std::pair<int64_t, int64_t>;  // the makespan, then the longest span

// No schedule scores less. A stage cannot start before the first micro-batch reaches it. And before
// a chunk's last I can set out for the first stage, the chunk must have done each F and I, and as
// many W as made room for them.
Score lower_bound(const Pipeline& pipeline, int max_in_flight) {
  const int64_t count = pipeline.micro_batches;
  std::vector<int64_t> first_start(pipeline.stages, -1);
  std::vector<int64_t> work(pipeline.stages);
  std::vector<int64_t> room(pipeline.stages);
  for (const int stage : pipeline.stage_of_chunk) room[stage] += max_in_flight;
  Score bound;
  int64_t way_down = 0;
  int64_t way_up = pipeline.cost(0).weight;
  for (int chunk = 0; chunk < pipeline.chunks(); ++chunk) {
    const ChunkCost cost = pipeline.cost(chunk);
    const int stage = pipeline.stage_of_chunk[chunk];
    if (chunk > 0 && stage != pipeline.stage_of_chunk[chunk - 1]) {
      way_down += pipeline.link;
      way_up += pipeline.link;
    }
    if (first_start[stage] < 0) first_start[stage] = way_down;
    work[stage] += count * (cost.forward + cost.input + cost.weight);
    const int64_t round_trip = way_down + count * (cost.forward + cost.input) +
                               std::max<int64_t>(count - room[stage], 0) * cost.weight + way_up;
    bound.first = std::max({bound.first, round_trip, first_start[stage] + work[stage]});
    bound.second = std::max({bound.second, round_trip, work[stage]});
    way_down += cost.forward;
    way_up += cost.input;
  }
  return bound;
}

bool suits(const NamedSchedule& schedule, const Pipeline& pipeline) {
  if (schedule.rule == nullptr) return false;
  if (schedule.layout == NamedSchedule::kAny) return true;
  const int chunks =
      schedule.takes_other_chunks ? pipeline.chunks() / pipeline.stages : schedule.usual_chunks;
  return schedule.lay_out(pipeline.stages, chunks) == pipeline.stage_of_chunk;
}

// Sending the gradient before W delays nothing.
StageActions with_backward_split(const StageActions& stages) {
  StageActions split(stages.size());
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (Action action : stages[stage]) {
      if (action.kind == Action::kBackward) {
        split[stage].push_back({action.chunk, Action::kInput, action.micro_batch});
        action.kind = Action::kWeight;
      }
      split[stage].push_back(action);
    }
  }
  return split;
}

// Swaps the action at `from` along to `to`, but not past another of its chunk and kind, as
// micro-batches are alike. Returns where it ends up.
int shift(std::vector<Action>& actions, int from, int to) {
  const int step = to > from ? 1 : -1;
  for (; from != to; from += step) {
    Action& next = actions[from + step];
    if (next.chunk == actions[from].chunk && next.kind == actions[from].kind) break;
    std::swap(actions[from], next);
  }
  return from;
}

class Search {
 public:
  Search(const Pipeline& pipeline, int max_in_flight)
      : pipeline_(pipeline),
        max_in_flight_(max_in_flight),
        size_(int64_t{3} * pipeline.chunks() * pipeline.micro_batches),
        bound_(lower_bound(pipeline, max_in_flight)) {}

  StageActions run() && {
    for (const NamedSchedule& schedule : named_schedules()) {
      if (suits(schedule, pipeline_)) offer(with_backward_split(schedule.rule(pipeline_)));
    }
    int64_t effort = 0;
    for (const GreedyPolicy& policy : greedy_policies()) {
      if (score_ == bound_ || effort > kPolicyEffort) break;
      offer(greedy_schedule(pipeline_, max_in_flight_, policy));
      effort += 3 * size_;
    }
    polish();
    return std::move(best_);
  }

 private:
  static constexpr Score kImpossible{std::numeric_limits<int64_t>::max(), 0};

  Score score_of(const StageActions& actions) const {
    if (std::ranges::max(peak_in_flight(pipeline_, actions)) > max_in_flight_) return kImpossible;
    const Playback playback = play(pipeline_, actions);
    return playback.cycle.empty() ? Score{playback.makespan, playback.longest_span} : kImpossible;
  }

  void offer(StageActions actions) {
    const Score score = score_of(actions);
    if (score >= score_) return;
    score_ = score;
    best_ = std::move(actions);
  }

  // Moves one action at a time, and keeps a move that does no harm: several paths are often
  // critical at once, and no single move shortens them all.
  void polish() {
    std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): all ranks must draw alike
    const auto below = [&](int64_t count) { return static_cast<int>(random() % count); };
    StageActions trial = best_;
    const int64_t moves = std::min(kPolishEffort / size_, kMostMovesPerAction * size_);
    for (int64_t move = 0; move < moves && score_ != bound_; ++move) {
      std::vector<Action>& actions = trial[pipeline_.stage_of_chunk[below(pipeline_.chunks())]];
      const int last = static_cast<int>(actions.size()) - 1;
      const int from = below(last + 1);
      const int to = shift(actions, from,
                           std::clamp(from - kLongestMove + below(2 * kLongestMove + 1), 0, last));
      if (to == from) continue;
      const Score score = score_of(trial);
      if (score > score_) {
        shift(actions, to, from);
      } else if (score < score_) {
        score_ = score;
        best_ = trial;
      }
    }
  }

  const Pipeline& pipeline_;
  int max_in_flight_;
  int64_t size_;  // of a schedule, in actions
  Score bound_;
  Score score_ = kImpossible;
  StageActions best_;
};

}  // namespace

StageActions search_schedule(const Pipeline& pipeline, int max_in_flight) {
  return Search(pipeline, std::min(max_in_flight, pipeline.micro_batches)).run();
}

}  // namespace sortie
