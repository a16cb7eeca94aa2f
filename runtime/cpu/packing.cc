#include "runtime/cpu/packing.h"

#include <algorithm>
#include <utility>

#include "kernels/operands.h"

namespace sortie::cpu {

int64_t checked_length(const Tensor& lengths, int64_t row, int64_t most) {
  const int64_t length = lengths.values<int64_t>()[row];
  if (length < 0 || length > most) throw BadIndex(describe_bad_length(length, most), row);
  return length;
}

Packing::Packing(const KernelSpec& spec, const KernelSpec::Operand& sequence)
    : reverse_(spec.attributes.flag("reverse")) {
  const Shape most = with_rows(sequence.shard.local(), spec.max_rows);
  starts_.resize(most[1] + 2);
  longer_.resize(most[1] + 1);
  rows_.resize(most[0]);
  places_.resize(most[0] * most[1]);
}

// A counting sort, which keeps rows of one length in their order.
void Packing::arrange(const Tensor& lengths, int64_t positions) {
  lengths_ = lengths.values<int64_t>();
  positions_ = positions;
  steps_ = 0;
  std::fill_n(longer_.begin(), positions + 1, 0);
  for (int64_t row = 0; row < std::ssize(lengths_); ++row) {
    const int64_t length = checked_length(lengths, row, positions);
    ++longer_[length];
    steps_ = std::max(steps_, length);
  }
  for (int64_t length = steps_, rows = 0; length >= 0; --length) {
    rows += std::exchange(longer_[length], rows);
  }
  for (int64_t step = 0; step <= steps_; ++step) starts_[step + 1] = starts_[step] + longer_[step];
  for (int64_t row = 0; row < std::ssize(lengths_); ++row) {
    const int64_t length = lengths_[row];
    const int64_t lane = longer_[length]++;
    rows_[lane] = row;
    for (int64_t step = 0; step < length; ++step) {
      places_[starts_[step] + lane] = row * positions + (reverse_ ? length - 1 - step : step);
    }
  }
}

void Packing::clear_padding(float* sequence, int64_t width) const {
  for (const int64_t length : lengths_) {
    std::fill(sequence + length * width, sequence + positions_ * width, 0.0F);
    sequence += positions_ * width;
  }
}

}  // namespace sortie::cpu
