#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace sortie {

// Computes on the calling thread and on `threads` - 1 others, which sleep when idle. Its memory is
// host memory, and all work is done when a call returns.
std::unique_ptr<Device> make_cpu_device(int threads);

// The types that its make_kernel knows, sorted.
std::vector<std::string> cpu_kernel_types();

}  // namespace sortie
