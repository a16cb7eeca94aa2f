// Looking ids and labels up, and reporting those that are out of range.
#pragma once

#include "kernels/operands.h"
#include "runtime/cuda/kernels/common.cuh"

namespace sortie::cuda {

// Where a kernel reports. `check` comes from KernelContext::add_index_check.
struct Faults {
  explicit Faults(const KernelContext& context)
      : first{context.index_fault(), 1}, scalars(scalars_of(context)) {}

  __device__ bool claim(int check) const { return atomicCAS(&first[0].check, 0, check) == 0; }
  __device__ void fill(int64_t row, int64_t index) const {
    first[0].index = index;
    first[0].row = scalars[0].first_row + row;
  }
  // If several rows have a fault, any may be reported.
  __device__ void report(int check, int64_t row, int64_t index) const {
    if (claim(check)) fill(row, index);
  }

  template <typename Visit>
  void for_each_span(Visit visit) const {
    visit(first);
    visit(scalars);
  }

  Span<IndexFault> first;
  Span<const StepScalars> scalars;
};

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
    bound.per_row_ = call.inputs[index].shape.elements(1);
    return bound;
  }

  // Where this rank holds what `indices[at]` chooses. kElsewhere also stands for a bad index.
  __device__ int64_t find(Span<const int64_t> indices, int64_t at, const Faults& faults) const {
    const int64_t index = indices[at];
    if (axis_.has(index)) return axis_.locate(index);
    if (is_bad(index)) report_first(indices, faults);
    return IndexedAxis::kElsewhere;
  }

 private:
  __device__ bool is_bad(int64_t index) const {
    return !axis_.has(index) && !(kind_ == kLabels && index == kIgnoredLabel);
  }

  // Any thread may win the claim, so the winner searches from the start.
  __device__ void report_first(Span<const int64_t> indices, const Faults& faults) const {
    if (!faults.claim(number_)) return;
    int64_t at = 0;
    while (!is_bad(indices[at])) ++at;
    faults.fill(at / per_row_, indices[at]);
  }

  IndexedAxis axis_;
  Kind kind_;
  int number_;
  int64_t per_row_ = 1;
};

struct CheckedCache : Cache {
  struct Place {
    int64_t lane;
    int64_t position;

    __device__ bool exists() const {
      return lane != IndexedAxis::kElsewhere && position != IndexedAxis::kElsewhere;
    }
  };

  CheckedCache(const KernelSpec::Operand& cache, KernelContext& context)
      : Cache(cache),
        lane_check(lanes, IndexCheck::kIds, context),
        position_check(positions, IndexCheck::kIds, context) {}

  __device__ Place find(int64_t row, Span<const int64_t> lane_ids, Span<const int64_t> position_ids,
                        const Faults& faults) const {
    return {lane_check.find(lane_ids, row, faults), position_check.find(position_ids, row, faults)};
  }

  IndexCheck lane_check;
  IndexCheck position_check;
};

}  // namespace sortie::cuda
