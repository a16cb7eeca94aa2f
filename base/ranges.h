// Arithmetic on Ranges.
#pragma once

#include <algorithm>

#include "base/shard.h"

namespace sortie {

inline Range overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max<int64_t>(0, std::min(a.end(), b.end()) - begin)};
}

// Like share, of the things in `whole`.
inline Range share(Range whole, int64_t parts, int64_t index) {
  const Range part = share(whole.size, parts, index);
  return {whole.begin + part.begin, part.size};
}

}  // namespace sortie
