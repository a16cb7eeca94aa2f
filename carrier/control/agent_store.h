// torchrun's agent holds MASTER_PORT for a store of keys and values, PyTorch's TCPStore. So rank 0
// listens on a free port, and posts its number there.
#pragma once

#include <cstdint>

#include "carrier/control/socket.h"

namespace sortie {

// A connection to that store. Throws RunError with the reason alone.
class AgentStore {
 public:
  AgentStore(const Endpoint& agent, Deadline deadline);

  void post_port(uint16_t port, Deadline deadline) const;
  // 0 if none is posted.
  uint16_t posted_port(Deadline deadline) const;
  // The store outlives the ranks, and the next that start must not call this port. Never blocks.
  void withdraw_port() const;

 private:
  Socket socket_;
};

}  // namespace sortie
