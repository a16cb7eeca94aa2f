#include "carrier/control/vitals.h"

#include <fmt/core.h>

namespace sortie {

void Vitals::set_awaiting_input(bool awaiting) {
  awaiting_input_.store(awaiting, std::memory_order_relaxed);
  if (awaiting) note_progress();
}

void Vitals::set_witness(Witness* witness) {
  const std::scoped_lock lock(mutex_);
  witness_ = witness;
  note_progress();
}

bool Vitals::stop_requested() const {
  return another_stops_ || (options_.requests != nullptr && options_.requests->stop);
}

void Vitals::while_writing(const std::function<void()>& write) {
  writing_ = true;
  write();
  note_progress();
  writing_ = false;
}

wire::ControlFrame Vitals::heartbeat(AwakeTime now) {
  const bool progressed = progressed_.exchange(false);
  if (progressed || !awaiting_input_ || !stop_requested()) stop_blocked_since_ = now;
  wire::ControlFrame frame;
  frame.mutable_heartbeat()->set_progressed(progressed || awaiting_input_);
  frame.mutable_heartbeat()->set_stopping(stop_requested());
  const std::scoped_lock lock(mutex_);
  frame.mutable_heartbeat()->set_housekeeping(writing_ || (witness_ == nullptr && !finished_));
  return frame;
}

std::optional<wire::ControlFrame> Vitals::early_stop(AwakeTime now, bool joined) const {
  if (!stop_requested()) return std::nullopt;
  if (!joined) return verdict_frame(wire::Verdict::STOPPED, options_.rank, kStoppedEarly);
  if (now - stop_blocked_since_ < options_.input_patience) return std::nullopt;
  return verdict_frame(
      wire::Verdict::STOPPED, options_.rank,
      fmt::format("stopped within a step, as the source on rank {} has had no input for {}.",
                  options_.rank, format_seconds(options_.input_patience)));
}

std::optional<wire::ControlFrame> Vitals::activity(bool joined) {
  const std::scoped_lock lock(mutex_);
  std::optional<Activity> doing;
  if (witness_ != nullptr) {
    doing = witness_->testify();
  } else if (finished_) {
    doing = {writing_ ? "is writing the results" : "has finished its steps", !writing_};
  } else {
    doing = {joined ? "is between steps: it connects, loads or saves" : "has joined"};
  }
  if (!doing) return std::nullopt;
  wire::ControlFrame frame;
  frame.mutable_activity()->set_text(doing->text + (awaiting_input_ ? ", awaiting input" : ""));
  frame.mutable_activity()->set_waiting(doing->waiting);
  return frame;
}

}  // namespace sortie
