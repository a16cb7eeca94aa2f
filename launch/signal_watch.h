#pragma once

#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launch/pipe.h"

namespace sortie {

std::string signal_name(int signal);  // SIGKILL

// A wrapper such as `timeout` sends one SIGINT twice: to its child, and to its process group.
inline constexpr auto kSameInterrupt = std::chrono::milliseconds(50);

// While it lives, a launcher's signals are noted instead of ending the process, so that it can stop
// its ranks and remove its files. Signals belong to the process: keep one at a time.
class SignalWatch {
 public:
  using Clock = std::chrono::steady_clock;

  // How SIGINT, SIGTERM and SIGUSR1 end a job. SIGHUP and a second SIGINT always interrupt it.
  enum class Stop { kAtOnce, kAfterTheStep };

  explicit SignalWatch(Stop stop = Stop::kAtOnce);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

  // Sleeps until one of those signals comes, a child changes state, `descriptor` is readable, or
  // the deadline passes; not at all if a signal has come since the last wait. Returns whether this
  // process was itself suspended and continued.
  bool wait(int descriptor, std::optional<Clock::time_point> deadline);

  bool interrupted();
  void throw_if_interrupted();  // a RunError

  bool stop_requested();
  bool take_report_request();  // SIGQUIT

 private:
  void take_signals();
  void note_stop(int signal);

  Stop stop_;
  Pipe pipe_;
  std::vector<std::pair<int, struct sigaction>> replaced_;
  int interrupt_ = 0;
  std::optional<Clock::time_point> first_sigint_;
  bool stop_requested_ = false;
  bool report_requested_ = false;
  bool continued_ = false;
  bool taken_since_wait_ = false;
};

}  // namespace sortie
