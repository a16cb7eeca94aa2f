// Small files that people write by hand, as their editors save them.
#pragma once

#include <string>
#include <string_view>

#include "base/text_decoding.h"

namespace sortie {

// The bytes of a regular file of at most 64 MiB. `what` is its kind, for errors: "job file".
// Throws InputError.
std::string read_small_file(const std::string& path, std::string_view what);

}  // namespace sortie
