#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <system_error>

#include "base/printable_lines.h"

namespace sortie {

// One write, so that the lines of several ranks do not mix. The message may quote an operator's
// or a library's, which nothing has escaped yet.
inline void say(const std::string& message) {
  // Rank 0's progress bar may be on the terminal's current line.
  const char* const terminal = std::getenv("TERM");
  const bool erases =
      isatty(STDERR_FILENO) == 1 && terminal != nullptr && std::string_view(terminal) != "dumb";
  const std::string line =
      (erases ? "\r\x1b[Ksortie: " : "sortie: ") + printable_lines(message) + '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

// A command's answer, on standard output.
inline void print_result(std::string text) {
  if (!text.ends_with('\n')) text += '\n';
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

}  // namespace sortie
