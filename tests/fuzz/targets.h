#pragma once

#include <span>
#include <string_view>

#include "base/temporary_folder.h"

namespace sortie::fuzz {

// Hands any bytes to a reader, through files in `folder`. It may throw InputError, and no other.
struct Target {
  std::string_view name;
  void (*read)(std::string_view bytes, const TemporaryFolder& folder);
};

std::span<const Target> targets();

}  // namespace sortie::fuzz
