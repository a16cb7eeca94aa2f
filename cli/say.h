#pragma once

#include <cstdio>
#include <string>

namespace sortie {

// One write, so that the lines of several ranks do not mix.
inline void say(const std::string& message) {
  const std::string line = "sortie: " + message + '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace sortie
