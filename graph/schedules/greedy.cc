#include "graph/schedules/greedy.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>
#include <queue>
#include <utility>

#include "graph/schedules/playback.h"

namespace sortie {
namespace {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

class Greedy {
 public:
  Greedy(const Pipeline& pipeline, int max_in_flight, const GreedyPolicy& policy)
      : pipeline_(pipeline),
        policy_(policy),
        chunks_(pipeline.chunks()),
        stages_(pipeline.stages),
        actions_(pipeline.stages) {
    for (int id = pipeline.chunks() - 1; id >= 0; --id) {
      Stage& stage = stages_[pipeline.stage_of_chunk[id]];
      stage.chunks.push_back(id);
      stage.spare_slots += max_in_flight - 1;
    }
    size_windows();
    chunks_[0].activations.assign(pipeline.micro_batches, 0);
    alarms_.emplace(0, pipeline.stage_of_chunk[0]);
  }

  StageActions run() && {
    while (!alarms_.empty()) {
      const auto [now, stage] = alarms_.top();
      alarms_.pop();
      if (stages_[stage].free_at > now) continue;
      if (const std::optional<Action> action = choose(stages_[stage], now)) start(*action, now);
    }
    return std::move(actions_);
  }

 private:
  struct Chunk {
    int window = 1;
    int forwards = 0;  // these three count what has started
    int inputs = 0;
    int weights = 0;
    std::vector<int64_t> activations;  // when each arrives, once its sender has started
    std::vector<int64_t> gradients;
  };
  // Each chunk has one slot of its own, so the oldest micro-batch can always go on.
  struct Stage {
    std::vector<int> chunks;  // the last first
    int64_t spare_slots = 0;
    int64_t free_at = 0;
  };
  struct Candidate {
    Action action;
    int64_t start = kNever;
  };

  void size_windows() {
    std::vector<int64_t> work(pipeline_.stages);
    for (int id = 0; id < pipeline_.chunks(); ++id) {
      const ChunkCost cost = pipeline_.cost(id);
      work[pipeline_.stage_of_chunk[id]] += cost.forward + cost.input;
    }
    const int64_t period = std::max<int64_t>(std::ranges::max(work), 1);
    int64_t round_trip = 0;
    for (int id = pipeline_.chunks() - 2; id >= 0; --id) {
      const ChunkCost next = pipeline_.cost(id + 1);
      round_trip += next.forward + next.input + 2 * latency(id, id + 1);
      const int64_t percent = round_trip * policy_.window_percent / period;
      chunks_[id].window +=
          static_cast<int>(std::min<int64_t>((percent + 50) / 100, pipeline_.micro_batches));
    }
  }

  int64_t latency(int from, int to) const {
    return pipeline_.stage_of_chunk[from] == pipeline_.stage_of_chunk[to] ? 0 : pipeline_.link;
  }

  std::optional<Action> choose(const Stage& stage, int64_t now) const {
    Candidate forward;
    Candidate input;
    Candidate weight;
    bool needs_room = false;
    const auto consider = [now](Candidate& best, const Action& action, int64_t arrival) {
      if (std::max(arrival, now) < best.start) best = {action, std::max(arrival, now)};
    };
    for (const int id : stage.chunks) {
      const Chunk& chunk = chunks_[id];
      if (chunk.weights < chunk.inputs) consider(weight, {id, Action::kWeight, chunk.weights}, now);
      if (chunk.inputs < std::ssize(chunk.gradients)) {
        consider(input, {id, Action::kInput, chunk.inputs}, chunk.gradients[chunk.inputs]);
      }
      if (chunk.forwards == std::ssize(chunk.activations)) continue;
      if (chunk.forwards - chunk.inputs == chunk.window) continue;
      if (stage.spare_slots == 0 && chunk.forwards > chunk.weights) {
        needs_room = true;
      } else {
        consider(forward, {id, Action::kForward, chunk.forwards},
                 chunk.activations[chunk.forwards]);
      }
    }
    if (policy_.forward_first && forward.start == now) return forward.action;
    if (policy_.forward_first && needs_room && weight.start == now) return weight.action;
    if (input.start == now) return input.action;
    if (forward.start == now) return forward.action;
    if (weight.start != now) return std::nullopt;
    const int64_t gap = std::min(forward.start, input.start) - now;
    const int64_t length = pipeline_.cost(weight.action.chunk).weight;
    // The last I has no later one to hide its delay behind.
    const bool last =
        input.start != kNever && input.action.micro_batch + 1 == pipeline_.micro_batches;
    const int overrun = last && policy_.overrun_percent < 100 ? 0 : policy_.overrun_percent;
    if (needs_room || length - length * overrun / 100 <= gap) return weight.action;
    return std::nullopt;
  }

  void start(const Action& action, int64_t now) {
    const int id = action.chunk;
    const int home = pipeline_.stage_of_chunk[id];
    Chunk& chunk = chunks_[id];
    Stage& stage = stages_[home];
    stage.free_at = now + duration_of(action, pipeline_);
    alarms_.emplace(stage.free_at, home);
    actions_[home].push_back(action);
    const auto send = [&](int to, std::vector<int64_t>& arrivals) {
      arrivals.push_back(stage.free_at + latency(id, to));
      alarms_.emplace(arrivals.back(), pipeline_.stage_of_chunk[to]);
    };
    if (action.kind == Action::kForward) {
      if (chunk.forwards++ > chunk.weights) --stage.spare_slots;
      if (id + 1 < pipeline_.chunks()) {
        send(id + 1, chunks_[id + 1].activations);
      } else {
        send(id, chunk.gradients);
      }
    } else if (action.kind == Action::kInput) {
      ++chunk.inputs;
      if (id > 0) send(id - 1, chunks_[id - 1].gradients);
    } else if (++chunk.weights < chunk.forwards) {
      ++stage.spare_slots;
    }
  }

  using Alarm = std::pair<int64_t, int>;  // when a stage should look for work

  const Pipeline& pipeline_;
  GreedyPolicy policy_;
  std::vector<Chunk> chunks_;
  std::vector<Stage> stages_;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  StageActions actions_;
};

}  // namespace

std::vector<GreedyPolicy> greedy_policies() {
  std::vector<GreedyPolicy> policies;
  for (const bool forward_first : {true, false}) {
    for (const int window : {200, 300, 100, 175, 90, 75, 125, 150, 50, 400, 250, 60, 35, 20}) {
      for (const int overrun : {0, 100, 50}) policies.push_back({window, forward_first, overrun});
    }
  }
  return policies;
}

StageActions greedy_schedule(const Pipeline& pipeline, int max_in_flight,
                             const GreedyPolicy& policy) {
  return Greedy(pipeline, max_in_flight, policy).run();
}

}  // namespace sortie
