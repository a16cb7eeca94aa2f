#include "launch/signal_watch.h"

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>

#include "launch/say.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

// A handler has no other way to its watch. A signalfd would need none, but needs the signals
// blocked in every thread, and the user's main may have started some.
std::atomic<int> watch_descriptor = -1;

void note_signal(int signal) {
  const int saved = errno;
  const auto byte = static_cast<unsigned char>(signal);
  [[maybe_unused]] const ssize_t written = write(watch_descriptor, &byte, 1);
  errno = saved;
}

}  // namespace

std::string signal_name(int signal) {
  const char* const name = sigabbrev_np(signal);
  return name != nullptr ? std::string("SIG") + name : "signal " + std::to_string(signal);
}

SignalWatch::SignalWatch(Stop stop) : stop_(stop) {
  watch_descriptor = pipe_.writer();
  struct sigaction noting {};
  noting.sa_handler = note_signal;
  noting.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGQUIT, SIGCHLD, SIGCONT}) {
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    // As under nohup, or in a script's background.
    if ((signal == SIGHUP || signal == SIGINT) && before.sa_handler == SIG_IGN) continue;
    sigaction(signal, &noting, nullptr);
    replaced_.emplace_back(signal, before);
  }
}

SignalWatch::~SignalWatch() {
  for (const auto& [signal, before] : replaced_) sigaction(signal, &before, nullptr);
  watch_descriptor = -1;
}

bool SignalWatch::wait(int descriptor, std::optional<Clock::time_point> deadline) {
  int timeout_ms = -1;
  if (taken_since_wait_) {
    timeout_ms = 0;  // a query took it from the pipe, perhaps after the caller had last looked
  } else if (deadline) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - Clock::now());
    timeout_ms = std::clamp<int64_t>(left.count(), 0, INT_MAX);
  }
  std::array<pollfd, 2> watched{{{pipe_.reader(), POLLIN}, {descriptor, POLLIN}}};
  if (poll(watched.data(), watched.size(), timeout_ms) < 0 && errno != EINTR) {
    throw std::system_error(errno, std::generic_category(), "cannot wait for the ranks");
  }
  take_signals();
  taken_since_wait_ = false;
  return std::exchange(continued_, false);
}

bool SignalWatch::interrupted() {
  take_signals();
  return interrupt_ != 0;
}

void SignalWatch::throw_if_interrupted() {
  if (interrupted()) throw RunError("stopped by " + signal_name(interrupt_) + '.');
}

bool SignalWatch::stop_requested() {
  take_signals();
  return stop_requested_;
}

bool SignalWatch::take_report_request() {
  take_signals();
  return std::exchange(report_requested_, false);
}

void SignalWatch::take_signals() {
  for (unsigned char signal = 0; read(pipe_.reader(), &signal, 1) == 1;) {
    taken_since_wait_ = true;
    if (signal == SIGCONT) {
      continued_ = true;
    } else if (signal == SIGQUIT) {
      report_requested_ = true;
    } else if (signal != SIGCHLD && interrupt_ == 0) {
      note_stop(signal);
    }
  }
}

void SignalWatch::note_stop(int signal) {
  const bool again =
      signal == SIGINT && first_sigint_ && Clock::now() - *first_sigint_ >= kSameInterrupt;
  if (stop_ == Stop::kAtOnce || signal == SIGHUP || again) {
    interrupt_ = signal;
    return;
  }
  stop_requested_ = true;
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C may have ended the reader of the log too
  if (signal != SIGINT || first_sigint_) return;
  first_sigint_ = Clock::now();
  say("stopping after this step. Press Ctrl-C again to stop at once.");
}

}  // namespace sortie
