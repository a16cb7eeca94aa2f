#pragma once

#include <map>
#include <string>

#include "runtime/comm/doorbell.h"
#include "runtime/comm/store.h"

namespace sortie {

// Where a rank publishes its doorbell's address, before any ring or bus connects.
inline std::string doorbell_key(int rank) {
  return "doorbell/" + std::to_string(rank);
}

// The doorbells of this host's ranks, each mapped when it is first asked for.
class PeerDoorbells {
 public:
  explicit PeerDoorbells(Store& store) : store_(store) {}

  // May block in the store, so ask while connecting. The bell lasts as long as this object.
  Doorbell& of(int rank) {
    const auto known = bells_.find(rank);
    if (known != bells_.end()) return known->second;
    return bells_.try_emplace(rank, store_.get(doorbell_key(rank))).first->second;
  }

 private:
  Store& store_;
  std::map<int, Doorbell> bells_;
};

}  // namespace sortie
