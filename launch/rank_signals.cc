#include "launch/rank_signals.h"

#include <unistd.h>

#include <csignal>
#include <string_view>

#include "launch/exit_status.h"
#include "launch/signal_watch.h"

namespace sortie {
namespace {

// A handler has no other way to its object.
std::atomic<RankSignals*> current = nullptr;

}  // namespace

RankSignals::RankSignals(bool supervised) : supervised_(supervised) {
  current = this;
  struct sigaction handling {};
  handling.sa_handler = handle;
  handling.sa_flags = SA_RESTART;  // a source would take an interrupted read for its stream's end
  sigset_t held;
  sigemptyset(&held);
  for (const int signal : kRankSignals) {
    sigaddset(&held, signal);
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    if (signal == SIGINT && before.sa_handler == SIG_IGN) continue;  // started in the background
    sigaction(signal, &handling, nullptr);
    replaced_.emplace_back(signal, before);
  }
  pthread_sigmask(SIG_UNBLOCK, &held, nullptr);
}

RankSignals::~RankSignals() {
  // A signal that the launcher passed on may still be on its way, and must not count as a crash.
  for (auto& [signal, before] : replaced_) {
    if (supervised_ || requests_.stop) before.sa_handler = SIG_IGN;
    sigaction(signal, &before, nullptr);
  }
  current = nullptr;
}

void RankSignals::handle(int signal) {
  RankSignals* const self = current;
  if (self == nullptr) return;
  (signal == SIGQUIT ? self->requests_.report : self->requests_.stop) = true;
  // Ctrl-C also ends the `tee` that reads the log, which must not cost the checkpoint.
  if (signal != SIGQUIT) std::signal(SIGPIPE, SIG_IGN);
  if (signal != SIGINT || self->supervised_) return;

  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  int64_t first = 0;
  if (self->first_interrupt_ns_.compare_exchange_strong(first, now.count())) return;
  if (now - std::chrono::nanoseconds(first) < kSameInterrupt) return;
  constexpr std::string_view kLine = "sortie: stopped by SIGINT.\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kLine.data(), kLine.size());
  _exit(kRunFailed);
}

}  // namespace sortie
