#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <span>

#include "runtime/comm/byte_queue.h"
#include "runtime/comm/doorbell.h"
#include "runtime/tables/parcel.h"

namespace sortie {

// Parcels to and from one peer through shared memory, each after its size. One that is larger than
// the queue streams through it. The bool of a call is whether anything moved.
class ParcelQueues {
 public:
  ParcelQueues(std::span<std::byte> incoming, std::span<std::byte> outgoing, Doorbell& peer,
               ParcelPool& pool)
      : reader_(incoming), writer_(outgoing), peer_(peer), pool_(pool) {}

  void send(Parcel parcel);
  bool send_more();
  bool flushed() const { return leaving_.empty(); }

  bool receive(const std::function<void(Parcel)>& receiver);

 private:
  ByteReader reader_;
  ByteWriter writer_;
  Doorbell& peer_;
  ParcelPool& pool_;
  std::deque<Parcel> leaving_;
  std::optional<size_t> written_;  // of the first of those, once its size is
  std::optional<Parcel> arriving_;
  size_t read_ = 0;
};

}  // namespace sortie
