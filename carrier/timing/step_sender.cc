#include "carrier/timing/step_sender.h"

#include <sys/resource.h>

#include <algorithm>
#include <limits>
#include <string>

#include "carrier/timing/mark_log.h"
#include "sortie/messages.pb.h"

namespace sortie {
namespace {

constexpr int64_t kUsualHoldNanoseconds = 2'000'000'000;
constexpr int64_t kPromptHoldNanoseconds = 100'000'000;
constexpr int64_t kMostMarksHeld = 1 << 15;
constexpr int kClockReadings = 5;

int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return int64_t{usage.ru_maxrss} * 1024;
}

}  // namespace

StepSender::StepSender(Control& control, int rank, int64_t timed_every, bool promptly)
    : control_(control),
      longest_hold_(promptly ? kPromptHoldNanoseconds : kUsualHoldNanoseconds),
      flushed_at_(steady_nanoseconds()),
      same_clock_(rank == 0) {
  batch_.set_rank(rank);
  batch_.set_timed_every(timed_every);
  compare_clocks();
}

void StepSender::add(timing::TimedStep step) {
  marks_ += step.times_size();
  *batch_.add_steps() = std::move(step);
  if (marks_ > kMostMarksHeld || steady_nanoseconds() - flushed_at_ > longest_hold_) {
    flush();
  }
}

void StepSender::flush() {
  if (batch_.steps().empty()) return;
  compare_clocks();  // each time, as clocks drift
  batch_.set_peak_resident_bytes(peak_resident_bytes());
  wire::Result result;
  result.set_timed_steps(batch_.SerializeAsString());
  control_.send_result(result.SerializeAsString());
  batch_.clear_steps();
  marks_ = 0;
  flushed_at_ = steady_nanoseconds();
}

// Rank 0 reads its clock between the question and the answer, which bounds the offset both ways.
void StepSender::compare_clocks() {
  if (same_clock_) return;
  int64_t least = std::numeric_limits<int64_t>::min();
  int64_t most = std::numeric_limits<int64_t>::max();
  for (int reading = 0; reading < kClockReadings; ++reading) {
    const int64_t asked = steady_nanoseconds();
    const int64_t theirs = std::stoll(control_.get(kClockKey));
    least = std::max(least, theirs - steady_nanoseconds());
    most = std::min(most, theirs - asked);
  }
  // Steady clocks count from boot, so those of two hosts do not come this close.
  same_clock_ = least <= 0 && most >= 0;
  batch_.set_clock_offset(same_clock_ ? 0 : least + (most - least) / 2);
}

}  // namespace sortie
