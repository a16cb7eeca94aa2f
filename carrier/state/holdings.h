// The numbers on a rank that a checkpoint is made of.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "carrier/state/placement.h"

namespace sortie {

namespace plan {
class Plan;
}
class Device;
struct RankState;
class TableShard;
class TableStore;

// A rank, as its checkpoints see it. What it refers to must outlive them.
struct Holder {
  const plan::Plan& plan;
  Device& device;
  const RankState* trainer = nullptr;  // null on a server
  TableStore* table = nullptr;         // null unless it has one of the remote updater's
  // For a run that starts afresh after all.
  std::function<void()> load_weights;
  // Host memory for the device's copies, which lasts as long as the rank.
  std::function<std::byte*(size_t bytes)> allocate_staging;

  // Brings rows that have fallen behind up to date.
  void catch_up() const;
};

// Consecutive memory with a part of one slot of a parameter. Never empty.
struct Holding {
  std::string parameter;
  std::string slot;
  Placement placement;
  float* values = nullptr;
  bool on_host = false;               // else in device memory
  const TableShard* table = nullptr;  // if set, `values` is in it, and may have fallen behind
};

// All that the rank needs to go on.
std::vector<Holding> holdings_of(const Holder& rank);

// Its share of the saving. `keepers` tells for each rank which folder it sees. Ranks that see the
// same one save each number that any of them needs, and replicas share out that work.
std::vector<Holding> holdings_to_save(const Holder& rank, const std::vector<int>& keepers);

}  // namespace sortie
