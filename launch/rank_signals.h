#pragma once

#include <array>
#include <csignal>
#include <utility>
#include <vector>

#include "carrier/control/control.h"

namespace sortie {

inline constexpr std::array kRankSignals{SIGINT, SIGTERM, SIGUSR1, SIGQUIT};

// Turns a carrier's signals into requests: SIGQUIT for a report, and the others to stop. A second
// SIGINT ends the process, unless it has a launcher of Sortie's own to count them. Signals belong
// to the process: keep one at a time.
class RankSignals {
 public:
  explicit RankSignals(bool supervised);
  RankSignals(const RankSignals&) = delete;
  RankSignals& operator=(const RankSignals&) = delete;
  ~RankSignals();

  Requests& requests() { return requests_; }

 private:
  static void handle(int signal);

  bool supervised_;
  Requests requests_;
  std::atomic<int64_t> first_interrupt_ns_ = 0;
  std::vector<std::pair<int, struct sigaction>> replaced_;
};

}  // namespace sortie
