#pragma once

#include <string>
#include <string_view>

#include "base/text.h"

namespace sortie {

// printable(), but line ends stay. JSON stays valid too, and means the same.
inline std::string printable_lines(std::string_view text) {
  std::string lines;
  for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos;) {
    lines += printable(text.substr(0, end)) + '\n';
    text.remove_prefix(end + 1);
  }
  return lines + printable(text);
}

}  // namespace sortie
