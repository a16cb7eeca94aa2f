#pragma once

#include <memory>

#include "runtime/device.h"

namespace sortie {

// Computes on the calling thread and on `threads` - 1 others, which sleep when idle. Its memory is
// host memory, and all work is done when a call returns.
std::unique_ptr<Device> make_cpu_device(int threads);

}  // namespace sortie
