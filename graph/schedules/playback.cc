#include "graph/schedules/playback.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace sortie {
namespace {

constexpr int64_t kUnplayed = -1;

class Player {
 public:
  Player(const Pipeline& pipeline, const StageActions& actions)
      : pipeline_(pipeline),
        actions_(actions),
        ends_(size_t{2} * pipeline.chunks() * pipeline.micro_batches, kUnplayed) {
    playback_.times.resize(actions.size());
    for (size_t stage = 0; stage < actions.size(); ++stage) {
      playback_.times[stage].reserve(actions[stage].size());
    }
  }

  Playback run() && {
    std::vector<int> awake(actions_.size());
    std::iota(awake.begin(), awake.end(), 0);
    while (!awake.empty()) {
      const int stage = awake.back();
      awake.pop_back();
      advance(stage, awake);
    }
    for (int stage = 0; stage < pipeline_.stages && playback_.cycle.empty(); ++stage) {
      if (playback_.times[stage].size() < actions_[stage].size()) find_cycle(stage);
    }
    measure();
    return std::move(playback_);
  }

 private:
  int64_t& end_of(const Action& action) {
    const size_t row = size_t{2} * action.chunk + (action.kind == Action::kForward ? 0 : 1);
    return ends_[row * pipeline_.micro_batches + action.micro_batch];
  }

  std::optional<Action> input_of(const Action& action) const {
    const auto [chunk, kind, micro_batch] = action;
    if (kind == Action::kWeight) return Action{chunk, Action::kInput, micro_batch};
    if (kind == Action::kForward) {
      if (chunk == 0) return std::nullopt;
      return Action{chunk - 1, Action::kForward, micro_batch};
    }
    if (chunk + 1 == pipeline_.chunks()) return Action{chunk, Action::kForward, micro_batch};
    return Action{chunk + 1, Action::kInput, micro_batch};
  }

  void advance(int stage, std::vector<int>& awake) {
    std::vector<Playback::Interval>& times = playback_.times[stage];
    while (times.size() < actions_[stage].size()) {
      const Action& action = actions_[stage][times.size()];
      int64_t start = times.empty() ? 0 : times.back().end;
      if (const std::optional<Action> input = input_of(action)) {
        const int64_t sent = end_of(*input);
        if (sent == kUnplayed) return;
        const bool remote = pipeline_.stage_of_chunk[input->chunk] != stage;
        start = std::max(start, sent + (remote ? pipeline_.link : 0));
      }
      times.push_back({start, start + duration_of(action, pipeline_)});
      if (action.kind == Action::kWeight) continue;
      end_of(action) = times.back().end;
      const int reader = action.chunk + (action.kind == Action::kForward ? 1 : -1);
      if (reader >= 0 && reader < pipeline_.chunks()) {
        awake.push_back(pipeline_.stage_of_chunk[reader]);
      }
    }
  }

  // Follows the waits from a stuck stage until they come round.
  void find_cycle(int stage) {
    std::vector<Playback::Wait>& waits = playback_.cycle;
    while (std::ranges::count(waits, stage, &Playback::Wait::stage) == 0) {
      const int position = static_cast<int>(playback_.times[stage].size());
      waits.push_back({stage, position, input_of(actions_[stage].at(position)).value()});
      stage = pipeline_.stage_of_chunk[waits.back().needs.chunk];
    }
    waits.erase(waits.begin(), std::ranges::find(waits, stage, &Playback::Wait::stage));
  }

  void measure() {
    double work = 0;
    for (const std::vector<Playback::Interval>& times : playback_.times) {
      if (times.empty()) continue;
      playback_.makespan = std::max(playback_.makespan, times.back().end);
      playback_.longest_span =
          std::max(playback_.longest_span, times.back().end - times.front().start);
      int64_t busy = 0;
      for (const Playback::Interval& interval : times) busy += interval.end - interval.start;
      work += static_cast<double>(busy);
    }
    if (playback_.longest_span == 0) return;
    playback_.bubble =
        std::max(0.0, 1 - work / pipeline_.stages / static_cast<double>(playback_.longest_span));
  }

  const Pipeline& pipeline_;
  const StageActions& actions_;
  std::vector<int64_t> ends_;  // of each F, and of each I or B
  Playback playback_;
};

}  // namespace

Playback play(const Pipeline& pipeline, const StageActions& actions) {
  return Player(pipeline, actions).run();
}

std::vector<double> peak_in_flight(const Pipeline& pipeline, const StageActions& actions) {
  std::vector<int> chunks_on(pipeline.stages);
  for (const int stage : pipeline.stage_of_chunk) ++chunks_on[stage];
  std::vector<double> peaks(pipeline.stages);
  for (int stage = 0; stage < pipeline.stages; ++stage) {
    int held = 0;
    int most = 0;
    for (const Action& action : actions[stage]) {
      if (action.kind == Action::kForward) most = std::max(most, ++held);
      if (action.kind == Action::kBackward || action.kind == Action::kWeight) --held;
    }
    peaks[stage] = 1.0 * most / std::max(chunks_on[stage], 1);
  }
  return peaks;
}

int64_t duration_of(const Action& action, const Pipeline& pipeline) {
  const ChunkCost cost = pipeline.cost(action.chunk);
  if (action.kind == Action::kForward) return cost.forward;
  return (action.kind == Action::kWeight ? 0 : cost.input) +
         (action.kind == Action::kInput ? 0 : cost.weight);
}

char letter_of(Action::Kind kind) {
  return "FBIW"[kind];
}

std::string name_of(const Action& action) {
  return std::to_string(action.chunk) + letter_of(action.kind) + std::to_string(action.micro_batch);
}

}  // namespace sortie
