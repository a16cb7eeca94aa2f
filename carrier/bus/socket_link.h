#pragma once

#include <memory>
#include <string>

#include "runtime/comm/ring.h"

namespace sortie {

// A link over a TCP connection of its own, whose ends prove that they know `secret`. Blocks until
// both members have called, with a deadline. Throws RunError.
std::unique_ptr<Ring> connect_socket_link(const RingSpec& spec, const RingContext& context,
                                          const std::string& secret);

}  // namespace sortie
