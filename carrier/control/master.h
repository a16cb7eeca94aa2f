// Where rank 0 listens, and how the others find it.
#pragma once

#include <optional>

#include "carrier/control/agent_store.h"
#include "carrier/control/control.h"
#include "carrier/control/socket.h"

namespace sortie {

struct MasterListener {
  Socket socket;
  std::optional<AgentStore> store;  // under torchrun: where its port is posted
};

// Both throw as join_job() does, and refuse a master beyond loopback without a secret.
MasterListener listen_as_master(const ControlOptions& options);
// Returns a connection that has been greeted.
Socket reach_master(const ControlOptions& options, Deadline deadline);

}  // namespace sortie
