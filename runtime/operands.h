// What the kernels of every device ask about their operands. GPU kernels call the constexpr
// members.
#pragma once

#include <string>
#include <string_view>

#include "runtime/device.h"

namespace sortie {

// Whether the first input is I64. Throws InputError unless it is that or F32.
bool takes_integers(const KernelSpec& spec);

// Finds ids or labels on one axis of a tensor that may be split over mp.
class IndexedAxis {
 public:
  static constexpr int64_t kElsewhere = -1;

  static IndexedAxis rows_of(const KernelSpec::Operand& table);
  static IndexedAxis classes_of(const KernelSpec::Operand& logits);
  static IndexedAxis lanes_of(const KernelSpec::Operand& cache);
  static IndexedAxis positions_of(const KernelSpec::Operand& cache);

  constexpr bool has(int64_t index) const { return index >= 0 && index < size_; }

  // Where this rank holds what `index` chooses, or kElsewhere. The axis must have it.
  constexpr int64_t locate(int64_t index) const {
    if (held_.size == extent_) return index;
    const int64_t within = index % extent_ - held_.begin;
    return within >= 0 && within < held_.size ? index / extent_ * held_.size + within : kElsewhere;
  }

  // The same for an index that the axis may lack.
  constexpr int64_t locate_any(int64_t index) const {
    return has(index) ? locate(index) : kElsewhere;
  }

  // locate() for element `at` of `indices`, which are in host memory. Throws BadIndex.
  int64_t find(const Tensor& indices, int64_t at) const {
    const int64_t index = static_cast<const int64_t*>(indices.data)[at];
    if (!has(index)) refuse(indices, at);
    return locate(index);
  }

  // BadIndex's text.
  std::string describe(int64_t bad_index) const;

 private:
  // `noun` is what an index is called, and `entries` what it chooses among.
  IndexedAxis(const Shard& shard, int axis, std::string_view noun, std::string_view entries);

  [[noreturn]] void refuse(const Tensor& indices, int64_t at) const;

  int64_t size_;
  int64_t extent_;  // of one group
  Range held_;      // of each group
  std::string_view noun_;
  std::string_view entries_;
};

// The axes of cached_attention's memory. kKeyOrValueAxis has the keys, then the values.
enum CacheAxis { kLaneAxis, kHeadAxis, kKeyOrValueAxis, kPositionAxis, kFeatureAxis };

// BadIndex's text for take_rows, and for logits from which no token can be chosen.
std::string describe_bad_row(int64_t index);
std::string describe_bad_logits();

}  // namespace sortie
