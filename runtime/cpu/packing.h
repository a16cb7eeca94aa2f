#pragma once

#include <cstdint>
#include <vector>

#include "runtime/device.h"

namespace sortie::cpu {

// Throws BadIndex unless it is from 0 to `most`.
int64_t checked_length(const Tensor& lengths, int64_t row, int64_t most);

// Numbers the real positions of ragged rows, as torch's PackedSequence does: step by step, and
// within a step by falling length. A row thus keeps its "lane" from one step to the next, and the
// lanes that go on are the first ones.
class Packing {
 public:
  // `sequence` is any operand [rows, T, ...]. With `reverse`, a row's first step is its end.
  Packing(const KernelSpec& spec, const KernelSpec::Operand& sequence);

  // Allocates nothing. Throws BadIndex.
  void arrange(const Tensor& lengths, int64_t positions);

  int64_t steps() const { return steps_; }
  int64_t tokens() const { return starts_[steps_]; }
  // Empty for the step after the last.
  Range tokens_of(int64_t step) const { return {starts_[step], starts_[step + 1] - starts_[step]}; }
  int64_t row_of(int64_t lane) const { return rows_[lane]; }
  int64_t place_of(int64_t token) const { return places_[token]; }  // in [rows, T]

  // Zeroes what no token covers in a tensor [rows, T, width].
  void clear_padding(float* sequence, int64_t width) const;

 private:
  bool reverse_;
  std::span<const int64_t> lengths_;
  int64_t positions_ = 0;
  int64_t steps_ = 0;
  std::vector<int64_t> starts_;  // by step
  std::vector<int64_t> longer_;  // by length: how many rows exceed it
  std::vector<int64_t> rows_;    // by lane
  std::vector<int64_t> places_;  // by token
};

}  // namespace sortie::cpu
