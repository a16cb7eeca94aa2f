#pragma once

#include "runtime/cuda/kernels/indices.cuh"

namespace sortie::cuda {

// For a factory: the number of a check on lengths that may reach `most`.
inline int add_length_check(int64_t most, KernelContext& context) {
  return context.add_index_check(
      [most](int64_t length) { return describe_bad_length(length, most); });
}

// A length that is out of range counts as 0. The forward kernel reports it.
__device__ inline int64_t length_of(Span<const int64_t> lengths, int64_t row, int64_t most) {
  return lengths[row] >= 0 && lengths[row] <= most ? lengths[row] : 0;
}

__device__ inline int64_t checked_length(Span<const int64_t> lengths, int64_t row, int64_t most,
                                         int check, Faults faults) {
  const int64_t length = length_of(lengths, row, most);
  if (length != lengths[row]) faults.report(check, row, lengths[row]);
  return length;
}

}  // namespace sortie::cuda
