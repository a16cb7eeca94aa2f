#pragma once

#include <cstdint>

namespace sortie {

// How often any thread has called operator new, which this test binary replaces.
int64_t allocation_count();

}  // namespace sortie
