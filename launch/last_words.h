// How a rank tells its launcher why it stops. The launcher prints that for one rank only.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "launch/ending.h"

namespace sortie {

struct LastWords {
  using Reason = Ending::Reason;

  // A script's `traceback` has all of its exception's message, so then only its first line is kept.
  LastWords(int rank, Ending ending, std::string traceback = "");

  // Gives up if the launcher does not read.
  void send(int pipe) const;

  // Throws the message that ends a run in which these words came first.
  [[noreturn]] void throw_verdict() const;

  int rank;
  Reason reason;
  std::string text;
  std::string traceback;
};

// All ranks share one pipe, so long words come in pieces, with those of others between them.
class LastWordsReader {
 public:
  // The words that the next piece belongs to, as far as they have come.
  std::optional<LastWords> receive(int pipe);

 private:
  std::map<int, std::string> texts_;  // by rank
};

}  // namespace sortie
