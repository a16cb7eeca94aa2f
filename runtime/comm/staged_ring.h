#pragma once

#include <memory>

#include "runtime/comm/ring.h"
#include "runtime/device.h"

namespace sortie {

// A ring over `device`'s memory whose other members may be plain host rings. It copies through
// staging memory, which it allocates here from `spec.bytes`. The device outlives it.
std::unique_ptr<Ring> make_staged_ring(std::unique_ptr<Ring> host_ring, const RingSpec& spec,
                                       Device& device);

}  // namespace sortie
