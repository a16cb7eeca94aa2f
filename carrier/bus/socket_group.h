#pragma once

#include <memory>
#include <vector>

#include "carrier/bus/peer_socket.h"
#include "runtime/comm/ring.h"

namespace sortie {

// A group over `peers`: a connection to each other member, in their order.
std::unique_ptr<Ring> make_socket_group(const RingSpec& spec, Doorbell& doorbell,
                                        std::vector<PeerSocket> peers);

}  // namespace sortie
