#include "runtime/tables/row_gradients.h"

#include <algorithm>

#include "runtime/cpu/optimizers.h"

namespace sortie {

RowGradients::RowGradients(int64_t most_rows, int64_t width)
    : width_(width), index_(most_rows), values_(most_rows * width) {}

void RowGradients::add(int64_t row, const float* gradient) {
  const int64_t known = size();
  const int64_t place = index_.insert(row);
  const std::span sums(values_.data() + place * width_, width_);
  if (place == known) {
    std::copy_n(gradient, width_, sums.begin());
  } else {
    cpu::mix(sums, 1, gradient, 1);
  }
}

const float* RowGradients::find(int64_t row) const {
  const int64_t place = index_.find(row);
  return place == RowIndex::kAbsent ? nullptr : values_.data() + place * width_;
}

double RowGradients::squared_norm(Range places) const {
  return cpu::sum_squares(values_.data(), {places.begin * width_, places.size * width_});
}

}  // namespace sortie
