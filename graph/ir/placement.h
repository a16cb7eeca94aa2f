// What each rank has of a tensor, and how the ranks get from one such placement to another.
#pragma once

#include <vector>

#include "base/mesh.h"
#include "base/shard.h"

namespace sortie::ir {

// Along an axis that none of these names, a tensor is replicated. But rows are always split: each
// replica has its own.
struct Placement {
  PerAxis<Split> splits;
  Axes partial;  // the tensor is the sum of what the ranks have
  // Replicated, but each rank uses it for its own part of the work, so its gradient is partial.
  Axes shared;

  static Placement split(Axes axes, const Split& split);

  Axes split_axes() const;
  Placement of_gradient() const { return {.splits = splits, .partial = shared}; }
  bool operator==(const Placement&) const = default;
};

struct Move {
  enum class Kind { kAllReduce, kReduceScatter, kAllGather, kSlice };
  Kind kind;
  Axes axes;
  Placement result;
};

// The moves of a reshard. There are none if each rank has its part already.
std::vector<Move> route(Placement from, const Placement& to);

}  // namespace sortie::ir
