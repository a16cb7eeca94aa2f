// What a rank holds of the model that a run saves, and how that reaches rank 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "carrier/state/placement.h"

namespace sortie {

struct RankState;

// The most that one read asks for.
inline constexpr int64_t kWeightPieceElements = 1 << 18;

// A part of one parameter. Over all ranks, the parts cover each element exactly once.
struct WeightPart {
  int param = 0;  // in the Plan
  Placement placement;
  // Copies the part's elements from `first` on to the host, as they are to be saved. It runs on the
  // rank's own thread after the last step, and may be asked for the same elements again.
  std::function<void(int64_t first, std::span<float> out)> read;
};

// A part whose values lie side by side in the memory of `rank`'s device.
WeightPart part_on_device(const RankState& rank, int param, const Placement& placement,
                          const float* values);

// Those of a rank of the mesh, without what the remote updater's tables own.
std::vector<WeightPart> weight_parts(const RankState& rank);

// Takes F32 values, from element `first` of a whole parameter on.
using WeightSink = std::function<void(int param, int64_t first, std::span<const std::byte> values)>;
// Feeds a sink all of a model in bounded pieces, in order. It may be called several times.
using WeightSource = std::function<void(const WeightSink&)>;

}  // namespace sortie
