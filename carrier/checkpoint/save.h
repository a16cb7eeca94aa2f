#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "carrier/checkpoint/op_states.h"
#include "carrier/checkpoint/site.h"
#include "carrier/state/holdings.h"
#include "sortie/checkpoint.pb.h"

namespace sortie {

inline constexpr int64_t kSavedChunkElements = 1 << 18;

// Gives a chunk of a Holding up to date and in host memory, where it lasts until the next call.
using ChunkView = std::function<std::span<const float>(const Holding&, std::span<const float>)>;

// Writes this rank's file, and has the keepers publish the checkpoint and prune to `keep`. All
// ranks call it, and return the same: why it is not saved, or nothing. Throws if the job has
// failed.
std::string save_checkpoint(Site& site, checkpoint::Manifest manifest,
                            const std::vector<Holding>& holdings, OpSnapshot ops,
                            const ChunkView& view, int keep);

}  // namespace sortie
