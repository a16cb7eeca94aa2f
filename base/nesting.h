#pragma once

#include <fmt/core.h>

#include <string>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {

inline constexpr int kDeepestJson = 32;

// The JSON library parses any depth, but copies and prints by recursion. Throws InputError.
template <typename Json>
void check_nesting(const Json& json, const std::string& path, int depth = 1) {
  if (!json.is_structured()) return;
  if (depth > kDeepestJson) {
    throw InputError(
        fmt::format("{}: its JSON nests more than {} levels deep. Is it the right file?",
                    printable(path), kDeepestJson));
  }
  for (const Json& child : json) check_nesting(child, path, depth + 1);
}

}  // namespace sortie
