#pragma once

#include <cstddef>
#include <cstdint>

namespace sortie {

// How often any thread has called operator new, which this test binary replaces.
int64_t allocation_count();

// The most bytes that one call has asked for since this was last called.
size_t take_largest_allocation();

}  // namespace sortie
