#pragma once

#include <cstdint>
#include <span>

namespace sortie {

// Which rows each step takes: a function of the step alone, so that all ranks agree without
// talking. An epoch's last batch may be short, and the next step starts over. Steps count from 1.
class Batching {
 public:
  Batching(int64_t rows, int64_t batch_size, bool shuffle, uint64_t seed);

  int64_t steps_per_epoch() const;
  int64_t batch_rows(int64_t step) const;

  // The data's rows at places first, first + 1, ... of the step's batch.
  void select(int64_t step, int64_t first, std::span<int64_t> rows) const;

 private:
  int64_t rows_;
  int64_t batch_size_;
  bool shuffle_;
  uint64_t key_;
};

}  // namespace sortie
