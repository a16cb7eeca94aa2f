// The numbers on a rank that a checkpoint is made of.
#pragma once

#include <string>
#include <vector>

#include "carrier/checkpoint/placement.h"

namespace sortie {

struct RankState;

// Consecutive memory with a part of one slot of a parameter. Never empty.
struct Holding {
  std::string parameter;
  std::string slot;
  Placement placement;
  float* values = nullptr;
  bool on_host = false;  // else in device memory
};

// All that the rank needs to go on. To read the values, first call Parameters::catch_up.
std::vector<Holding> holdings_of(const RankState& rank);

// Its share of the saving. `keepers` tells for each rank which folder it sees. Ranks that see the
// same one save each number that any of them needs, and replicas share out that work.
std::vector<Holding> holdings_to_save(const RankState& rank, const std::vector<int>& keepers);

}  // namespace sortie
