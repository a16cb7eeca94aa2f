#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/shard.h"
#include "runtime/tables/row_index.h"

namespace sortie {

// A table's gradient as its distinct touched rows, in the order in which each was first added. Sums
// follow the order of the calls, so equal calls give equal bits. Only the constructor allocates.
class RowGradients {
 public:
  RowGradients(int64_t most_rows, int64_t width);

  // Adds `width` numbers to the row's.
  void add(int64_t row, const float* gradient);
  void clear() { index_.clear(); }

  int64_t size() const { return index_.size(); }
  int64_t width() const { return width_; }
  std::span<const int64_t> rows() const { return index_.rows(); }
  // Of all rows, end to end.
  std::span<const float> values() const { return std::span(values_).first(size() * width_); }
  // Null for a row that is untouched.
  const float* find(int64_t row) const;

  // Of some of rows(), by their places in it.
  double squared_norm(Range places) const;

 private:
  int64_t width_;
  RowIndex index_;
  std::vector<float> values_;
};

}  // namespace sortie
