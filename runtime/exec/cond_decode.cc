#include <algorithm>
#include <array>
#include <deque>

#include "base/decoding.h"
#include "proto/views.h"
#include "runtime/exec/cond.h"
#include "runtime/exec/prompts.h"

namespace sortie {
namespace {

// A sequence has a lane of the cache from its first token to its last, but no fixed slot. Each
// round takes its share of those that are ready, so slots stay even as sequences come and go.
class Decoder {
 public:
  explicit Decoder(const ActionSite& site)
      : rank_(site.rank),
        loop_(site.graph.loop()),
        sequences_(attributes_of(site.instruction.attrs()).integer("lanes")),
        choosing_(loop_.depth()) {
    for (int64_t lane = std::ssize(sequences_); lane-- > 0;) free_.push_back(lane);
  }

  int64_t operator()() {
    std::vector<int64_t>& choosing = choosing_[turn_];
    turn_ = (turn_ + 1) % choosing_.size();
    const std::span chosen = rank_.shelves[loop_.carries(0).next()].at(0).values<int64_t>();
    for (size_t i = 0; i < choosing.size(); ++i) extend(choosing[i], chosen[i]);
    choosing.clear();
    for (Prompt& prompt : rank_.round.prompts->take(std::ssize(free_))) admit(std::move(prompt));
    send_out(choosing);
    return active();
  }

 private:
  struct Sequence {
    Prompt prompt;
    std::vector<int64_t> tokens;  // the prompt, and what has been chosen
    int64_t cached = 0;           // how many of them have been sent out
  };

  int64_t active() const { return std::ssize(sequences_) - std::ssize(free_); }

  void admit(Prompt prompt) {
    Sequence& sequence = sequences_[free_.back()];
    sequence.tokens = prompt.ids;
    sequence.cached = 0;
    sequence.prompt = std::move(prompt);
    ready_.push_back(free_.back());
    free_.pop_back();
  }

  void extend(int64_t lane, int64_t token) {
    Sequence& sequence = sequences_[lane];
    const Prompt& prompt = sequence.prompt;
    sequence.tokens.push_back(token);
    const std::span added = std::span(sequence.tokens).subspan(prompt.ids.size());
    if (std::ssize(added) < prompt.max_new_tokens &&
        std::ranges::count(prompt.end_tokens, token) == 0) {
      return ready_.push_back(lane);
    }
    if (rank_.at.shard() == 0) rank_.round.prompts->answer(prompt.number, added);
    free_.push_back(lane);
  }

  // Slots pass the stages in order, so the next part of a long prompt need not wait for the last.
  void send_out(std::vector<int64_t>& choosing) {
    using namespace decoding;
    const int64_t room = rank_.plan.max_rows();
    const auto shelf = [&](int column) -> Shelf& {
      return rank_.shelves[loop_.carries(column).current()];
    };
    std::array<std::span<int64_t>, kColumns> columns;
    for (int i = 0; i < kColumns; ++i) columns[i] = shelf(i).resize(0, room).values<int64_t>();

    int64_t rows = 0;
    int64_t share = std::min(divide_up(active(), loop_.slots()), std::ssize(ready_));
    for (; share > 0 && rows < room; --share) {
      const int64_t lane = ready_.front();
      ready_.pop_front();
      Sequence& sequence = sequences_[lane];
      for (; sequence.cached < std::ssize(sequence.tokens) && rows < room; ++rows) {
        columns[kIds][rows] = sequence.tokens[sequence.cached];
        columns[kLanes][rows] = lane;
        columns[kPositions][rows] = sequence.cached++;
      }
      if (sequence.cached < std::ssize(sequence.tokens)) {
        ready_.push_back(lane);
        continue;
      }
      columns[kPicks][choosing.size()] = rows - 1;
      columns[kStreams][choosing.size()] = sequence.prompt.number;
      columns[kPlaces][choosing.size()] = sequence.cached;
      choosing.push_back(lane);
    }
    for (int i = 0; i < kColumns; ++i) shelf(i).resize(0, i < kPicks ? rows : std::ssize(choosing));
  }

  RankState& rank_;
  const plan::Loop& loop_;
  std::vector<Sequence> sequences_;  // by lane
  std::vector<int64_t> free_;        // these three hold lanes
  std::deque<int64_t> ready_;
  std::vector<std::vector<int64_t>> choosing_;  // by round in flight
  size_t turn_ = 0;
};

}  // namespace

CondPolicy decode_sequences(const ActionSite& site) {
  return Decoder(site);
}

}  // namespace sortie
