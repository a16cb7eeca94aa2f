#pragma once

#include <exception>
#include <string>

namespace sortie {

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

  static Ending of(const std::exception_ptr& error);
  [[noreturn]] void raise() const;
  int exit_status() const;
};

}  // namespace sortie
