// Looking ids and labels up, and reporting those that are out of range.
#pragma once

#include "runtime/cuda/kernels/common.cuh"
#include "runtime/operands.h"

namespace sortie::cuda {

class IndexCheck {
 public:
  enum Kind { kIds, kLabels };  // of which kIgnoredLabel is allowed

  IndexCheck(const IndexedAxis& axis, Kind kind, KernelContext& context)
      : axis_(axis),
        kind_(kind),
        number_(context.add_index_check([axis](int64_t index) { return axis.describe(index); })) {}

  // The check for one launch, whose input `index` has the ids or labels.
  IndexCheck of(const Launch& call, size_t index) const {
    IndexCheck bound = *this;
    bound.first_row_ = call.first_row;
    bound.per_row_ = call.inputs[index].shape.elements(1);
    return bound;
  }

  // Where this rank holds what `indices[at]` chooses. kElsewhere also stands for a bad index.
  __device__ int64_t find(Span<const int64_t> indices, int64_t at, Span<IndexFault> fault) const {
    const int64_t index = indices[at];
    if (axis_.has(index)) return axis_.locate(index);
    if (is_bad(index)) report_first(indices, fault[0]);
    return IndexedAxis::kElsewhere;
  }

 private:
  __device__ bool is_bad(int64_t index) const {
    return !axis_.has(index) && !(kind_ == kLabels && index == kIgnoredLabel);
  }

  // Any thread may win the claim, so the winner searches from the start.
  __device__ void report_first(Span<const int64_t> indices, IndexFault& fault) const {
    if (atomicCAS(&fault.check, 0, number_) != 0) return;
    int64_t at = 0;
    while (!is_bad(indices[at])) ++at;
    fault.index = indices[at];
    fault.row = first_row_ + at / per_row_;
  }

  IndexedAxis axis_;
  Kind kind_;
  int number_;
  int64_t first_row_ = 0;
  int64_t per_row_ = 1;
};

// For faults that no IndexedAxis describes. If several rows have one, any may be reported.
struct RowCheck {
  int number;  // from KernelContext::add_index_check
  int64_t first_row;

  __device__ void report(int64_t row, int64_t index, Span<IndexFault> fault) const {
    if (atomicCAS(&fault[0].check, 0, number) != 0) return;
    fault[0].index = index;
    fault[0].row = first_row + row;
  }
};

inline Span<IndexFault> fault_of(const KernelContext& context) {
  return {context.index_fault(), 1};
}

}  // namespace sortie::cuda
