#pragma once

#include <string>

#include <chrono>
#include <deque>
#include <optional>
#include <vector>
#include "carrier/job/prepare.h"
#include "carrier/timing/profile.h"
#include "carrier/timing/trace_file.h"

namespace sortie {

// Rank 0's end of the timers: it joins the ranks' steps, and writes timings.json and trace.json.
// One thread at a time may use it.
class TimeAccount {
 public:
  // With an empty `folder` it writes no files. `name` is what people call it. Touches nothing until
  // the first take().
  TimeAccount(const PreparedJob& prepared, std::string folder, std::string name);
  // Unless finish() ran, writes what it has, if it can.
  ~TimeAccount();

  // A serialized timing::TimedSteps.
  void take(const std::string& timed_steps);
  // Writes the files. Returns the summary, which is empty if no step was timed.
  std::string finish() { return close(true); }

 private:
  using Clock = std::chrono::steady_clock;
  struct Rank {
    std::deque<timing::TimedStep> steps;  // that some other rank has yet to send
    int64_t clock_offset = 0;
    int64_t peak_resident_bytes = 0;
  };

  std::string close(bool finished);
  void join_oldest_step();
  timing::Timings save(bool finished);

  const plan::Plan& plan_;
  std::string folder_;
  std::string name_;
  bool traces_;
  std::vector<Rank> ranks_;
  Profile profile_;
  std::optional<TraceFile> trace_;
  int64_t timed_every_ = 0;
  Clock::time_point saved_at_ = Clock::now();
  bool closed_ = false;
};

}  // namespace sortie
