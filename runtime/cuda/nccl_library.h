#pragma once

#include <string>

namespace sortie {

// Such as "2.28.9". Throws RunError if NCCL cannot be loaded, or is too old.
std::string nccl_version();

}  // namespace sortie
