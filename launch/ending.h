#pragma once

#include <exception>
#include <string>

#include "sortie/errors.h"

namespace sortie {

// A launcher's verdict on a failed run.
struct RankFailure : RunError {
  RankFailure(int rank, const std::string& text) : RunError(text), rank(rank) {}

  int rank;  // that failed first
};

// Why a command did not succeed: an exception, in a form that can pass between processes.
struct Ending {
  enum class Reason {
    kFailed,
    kBadInput,
    kFollowed,  // another rank failed first, and the text names it
    kStopped,   // on request
  };

  Reason reason = Reason::kFailed;
  std::string text;
  int rank = -1;  // of a RankFailure

  static Ending of(const std::exception_ptr& error);
  [[noreturn]] void raise() const;
  int exit_status() const;
};

}  // namespace sortie
