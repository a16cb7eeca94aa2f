#pragma once

#include "runtime/cpu/product.h"

namespace sortie::cpu {

inline constexpr int64_t kMostThinRows = 24;  // beyond which copying b pays

// `multiply` for a few rows, whose cost is that of fetching b from memory. It reads b once, as it
// is stored, and copies none of it. The elements of a row of a must be neighbours.
void multiply_thin(const Product& product, float* scratch);

}  // namespace sortie::cpu
