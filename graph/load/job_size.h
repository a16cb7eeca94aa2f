// A job within the limit on files could still take gigabytes once it is parsed: an empty task is
// two bytes in binary form. So each reader counts what it is about to store.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>

namespace sortie {

struct JobSize {
  static constexpr int64_t kMostObjects = 1 << 20;
  static constexpr int64_t kMostNumbers = 1 << 23;

  int64_t objects = 0;  // messages and strings
  int64_t numbers = 0;

  std::optional<std::string> problem() const {
    if (objects <= kMostObjects && numbers <= kMostNumbers) return std::nullopt;
    return fmt::format(
        "this job is too large: it may have {} messages and strings, and {} numbers.", kMostObjects,
        kMostNumbers);
  }
};

}  // namespace sortie
