#pragma once

#include <memory>
#include <string>

#include "carrier/job/prepare.h"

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
  std::string finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace sortie
