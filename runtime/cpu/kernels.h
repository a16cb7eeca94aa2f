// What the families of CPU kernels share. A new kernel is a factory in the file of its family, and
// a line in the table at the end of that file.
#pragma once

#include <span>
#include <string_view>

#include "runtime/cpu/workers.h"
#include "runtime/device.h"

namespace sortie::cpu {

struct KernelType {
  std::string_view name;
  Kernel (*make)(const KernelSpec& spec, Workers& workers);
};
using KernelTable = std::span<const KernelType>;

KernelTable attention_kernels();
KernelTable cast_kernels();
KernelTable copy_kernels();
KernelTable elementwise_kernels();
KernelTable embedding_kernels();
KernelTable layer_norm_kernels();
KernelTable linear_kernels();
KernelTable loss_kernels();
KernelTable selection_kernels();

template <typename T = float>
const T* input(const Launch& launch, size_t index) {
  return static_cast<const T*>(launch.inputs[index].data);
}

template <typename T = float>
T* output(const Launch& launch, size_t index = 0) {
  return static_cast<T*>(launch.outputs[index].data);
}

// The product of all dimensions but the last. Unlike a division, it holds when the last is 0.
inline int64_t leading_elements(const Shape& shape) {
  int64_t product = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) product *= shape[axis];
  return product;
}

// Whether the first input is I64. Throws InputError unless it is that or F32.
bool takes_integers(const KernelSpec& spec);

// Finds ids or labels on one axis of a tensor that may be split over mp.
class IndexedAxis {
 public:
  static constexpr int64_t kElsewhere = -1;

  // `noun` is what an index is called, and `entries` what it chooses among.
  IndexedAxis(const Shard& shard, int axis, std::string_view noun, std::string_view entries);

  // Where this rank holds what element `at` of `indices` chooses, or kElsewhere. Throws BadIndex.
  int64_t find(const Tensor& indices, int64_t at) const {
    const int64_t index = static_cast<const int64_t*>(indices.data)[at];
    if (index < 0 || index >= size_) refuse(indices, at);
    if (held_.size == extent_) return index;
    const int64_t within = index % extent_ - held_.begin;
    return within >= 0 && within < held_.size ? index / extent_ * held_.size + within : kElsewhere;
  }

 private:
  [[noreturn]] void refuse(const Tensor& indices, int64_t at) const;

  int64_t size_;
  int64_t extent_;  // of one group
  Range held_;      // of each group
  std::string_view noun_;
  std::string_view entries_;
};

}  // namespace sortie::cpu
