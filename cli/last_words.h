// How a rank tells its launcher why it stops.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "cli/ending.h"

namespace sortie {

struct LastWords {
  using Reason = Ending::Reason;

  LastWords() = default;
  LastWords(int rank, Reason reason, std::string_view message);  // keeps its first line

  // Words that do not fit in the pipe are lost: the first ones count.
  void send(int pipe) const;
  static std::optional<LastWords> receive(int pipe);

  // Throws the line that ends a run in which these words came first.
  [[noreturn]] void throw_verdict() const;

  int rank = 0;
  Reason reason = Reason::kFailed;
  std::array<char, 1016> text{};  // ends in NUL
};

}  // namespace sortie
