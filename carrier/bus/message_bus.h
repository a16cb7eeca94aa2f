#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "interceptors/actor_host.h"
#include "interceptors/message.h"
#include "runtime/comm/doorbell.h"
#include "runtime/comm/store.h"
#include "runtime/tables/parcel.h"

namespace sortie {

// Carries interceptors' messages to other ranks, in order for each pair. Only the rank's issuing
// thread calls it, and no call blocks. Destroying it drops what is still on its way, so keep it
// until all ranks have finished.
class MessageBus {
 public:
  virtual ~MessageBus() = default;

  // The message is on its way when this returns: the caller may compute for long afterwards.
  virtual void send(int rank, const Message& message) = 0;
  // Parcels keep their order among themselves. A large one may need later polls to leave.
  virtual void send(int rank, Parcel parcel) = 0;
  // Whether none does.
  virtual bool flushed() const = 0;

  // Hands arrived messages to the receiver, and returns whether anything moved. When more can, the
  // doorbell rings.
  virtual bool poll() = 0;
};

// All empty in a job without tables.
struct ParcelOptions {
  ParcelPool* pool = nullptr;  // must outlive the bus
  size_t queue_bytes = 0;      // in shared memory, from each peer
  std::function<void(Parcel)> receiver;
};

struct BusOptions {
  int rank = 0;
  std::vector<int> peers;  // this rank is among theirs too
  Store& store;
  Doorbell& doorbell;
  // Called on the issuing thread, from poll() or from ActorHost::run().
  std::function<void(const Message&)> receiver;
  ParcelOptions parcels = {};
};

// Both block until the peers have connected, with a deadline.
std::unique_ptr<MessageBus> connect_shared_memory_bus(const BusOptions& options);
// Through CAF's middleman, on sockets that are bound to `address` and greeted with `token`. The
// host must be networked, must outlive the bus, and must be run for messages to arrive.
std::unique_ptr<MessageBus> connect_tcp_bus(const BusOptions& options, ActorHost& host,
                                            const std::string& address, const std::string& token);

}  // namespace sortie
