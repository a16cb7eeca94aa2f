#pragma once

#include <memory>
#include <string>

#include "runtime/comm/ring.h"

namespace sortie {

// Rings between hosts: groups and links, on sockets that are greeted with `secret`.
std::unique_ptr<RingLibrary> make_network_library(const RingContext& context, std::string secret);

}  // namespace sortie
