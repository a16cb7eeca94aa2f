#pragma once

#include <exception>
#include <optional>
#include <string>
#include <string_view>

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
  int rank = -1;          // whose last words these are, or that a RankFailure blames
  std::string traceback;  // of a script

  static Ending of(const std::exception_ptr& error);
  [[noreturn]] void raise() const;
  // Throws the message that ends a run in which these last words came first.
  [[noreturn]] void raise_verdict() const;
  int exit_status() const;

  // Both ends are the same program. A long text is cut.
  std::string encode() const;
  static std::optional<Ending> decode(std::string_view bytes);

  // Through a file, or a Pipe of messages. Gives up if nobody reads.
  void send(int descriptor) const;
  static std::optional<Ending> receive(int descriptor);
};

}  // namespace sortie
