#pragma once

#include <memory>

#include "carrier/bus/peer_socket.h"
#include "runtime/comm/ring.h"

namespace sortie {

std::unique_ptr<Ring> make_socket_link(const RingSpec& spec, Doorbell& doorbell, PeerSocket peer);

}  // namespace sortie
