#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "carrier/control/line.h"

namespace sortie {

// What a rank tells the hub of itself: that it lives, whether it gets on, and what it is doing. Its
// own threads note that, and the control thread makes frames of it.
class Vitals {
 public:
  explicit Vitals(const ControlOptions& options) : options_(options) {}

  // See Control for these four.
  void note_progress() { progressed_.store(true, std::memory_order_relaxed); }
  void set_awaiting_input(bool awaiting);
  void set_witness(Witness* witness);
  bool stop_requested() const;

  void note_finished() { finished_ = true; }
  void note_another_stops() { another_stops_ = true; }
  // Rank 0's output is housekeeping, which has a longer deadline than a step's work.
  void while_writing(const std::function<void()>& write);

  // The rest is for the control thread.
  wire::ControlFrame heartbeat(AwakeTime now);
  // A verdict, if a request to stop cannot wait for the step's end.
  std::optional<wire::ControlFrame> early_stop(AwakeTime now, bool joined) const;
  // The answer to an inquiry, unless that is not known yet.
  std::optional<wire::ControlFrame> activity(bool joined);

 private:
  const ControlOptions& options_;
  std::atomic<bool> progressed_ = false;
  std::atomic<bool> awaiting_input_ = false;
  std::atomic<bool> writing_ = false;
  std::atomic<bool> finished_ = false;
  std::atomic<bool> another_stops_ = false;
  std::mutex mutex_;  // guards witness_
  Witness* witness_ = nullptr;
  AwakeTime stop_blocked_since_{};
};

}  // namespace sortie
