#pragma once

#include "base/shard.h"

namespace sortie::cuda {

// Where a shard's elements lie in the whole tensor, or in a whole row: in runs of equal length.
struct Runs {
  int64_t count;
  int64_t length;
  int64_t first;
  int64_t pitch;

  constexpr int64_t start_of(int64_t run) const { return first + run * pitch; }
};

// The runs of the first `elements` of the shard, which must be at least one.
inline Runs runs_of(const Shard& shard, int64_t elements) {
  const Range run = shard.locate(0, elements);
  const int64_t pitch = shard.split().replicated() ? 0 : shard.extent() * shard.inner();
  return {elements / run.size, run.size, run.begin, pitch};
}

}  // namespace sortie::cuda
