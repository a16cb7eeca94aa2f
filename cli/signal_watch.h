#pragma once

#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/pipe.h"

namespace sortie {

std::string signal_name(int signal);  // SIGKILL

// While it lives, SIGINT, SIGTERM and SIGHUP are noted instead of ending the process, so that it
// can stop its ranks and remove its files. Signals belong to the process: keep one at a time.
class SignalWatch {
 public:
  using Clock = std::chrono::steady_clock;

  SignalWatch();
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Sleeps until one of those signals comes, a child changes state, `descriptor` is readable, or
  // the deadline passes. Returns whether this process was itself suspended and continued.
  bool wait(int descriptor, std::optional<Clock::time_point> deadline);

  bool interrupted();
  void throw_if_interrupted();  // a RunError

 private:
  void take_signals();

  Pipe pipe_;
  std::vector<std::pair<int, struct sigaction>> replaced_;
  int interrupt_ = 0;
  bool continued_ = false;
};

}  // namespace sortie
