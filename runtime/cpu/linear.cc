// A linear layer's three products.
#include <algorithm>

#include "base/types.h"
#include "runtime/cpu/blas.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/product.h"
#include "runtime/cpu/thin_product.h"

namespace sortie::cpu {
namespace {

// Where OpenBLAS overtakes Sortie's own product: docs/kernels.md has the measurements.
constexpr int64_t kLargestOwnWeight = 1 << 20;
constexpr int64_t kLargestOwnGradient = 1 << 18;
constexpr int64_t kFewestOwnLanes = 8;
constexpr int64_t kAlwaysOwnLanes = 16;
// A smaller weight is likely to be in the cache.
constexpr int64_t kSmallestStreamedWeight = 1 << 15;

// Multiplies for one layer, on all threads.
class Multiplier {
 public:
  Multiplier(const KernelSpec::Operand& weight, int64_t largest_own, Workers& workers)
      : workers_(&workers) {
    const int64_t lanes = vector_lanes();
    const bool large = weight.shard.local().elements() > largest_own;
    if (lanes < kFewestOwnLanes || (large && lanes < kAlwaysOwnLanes)) blas_ = &Blas::get();
    workers.reserve_scratch(kProductScratch);
  }

  void operator()(const Product& product) const {
    if (product.rows == 0 || product.columns == 0) return;
    if (product.depth == 0) return write_addend(product);

    // Each thread reads all of one operand, so the other should be the larger.
    constexpr int64_t kStrip = 32;
    constexpr int64_t kMultiplyAddsPerCost = 16;
    const bool by_rows = product.rows > product.columns;
    const int64_t length = by_rows ? product.rows : product.columns;
    const int64_t breadth = by_rows ? product.columns : product.rows;
    const int64_t cost = kStrip * breadth * product.depth / kMultiplyAddsPerCost;
    const bool thin = product.rows <= kMostThinRows && product.a.column_stride == 1 &&
                      product.depth * product.columns >= kSmallestStreamedWeight;
    workers_->split(divide_up(length, kStrip), cost, [&](Part strips) {
      const int64_t begin = strips.begin * kStrip;
      const Range cut{begin, std::min(strips.end() * kStrip, length) - begin};
      const Product block =
          by_rows ? product.block(cut, {0, breadth}) : product.block({0, breadth}, cut);
      if (thin) {
        multiply_thin(block, strips.scratch);
      } else if (blas_ != nullptr) {
        blas_->multiply(block);
      } else {
        multiply(block, strips.scratch);
      }
    });
  }

 private:
  static void write_addend(const Product& product) {
    if (product.addend.data == nullptr) {
      std::fill_n(product.c, product.rows * product.columns, 0.0F);
    } else if (product.addend.data != product.c) {
      copy_matrix(product.addend, product.rows, product.columns, product.c, product.c_stride);
    }
  }

  Workers* workers_;
  const Blas* blas_ = nullptr;
};

Matrix matrix_of(const Tensor& tensor) {
  return {static_cast<const float*>(tensor.data), tensor.shape.back()};
}

// The first input times the weight or its transpose, plus the bias if there is one.
Kernel times_weight(const KernelSpec& spec, Workers& workers, bool transpose) {
  return [transpose,
          multiply = Multiplier(spec.inputs[1], kLargestOwnWeight, workers)](const Launch& launch) {
    const Tensor& x = launch.inputs[0];
    const Matrix weight = matrix_of(launch.inputs[1]);
    const int64_t columns = launch.outputs[0].shape.back();
    multiply({leading_elements(x.shape), columns, x.shape.back(), matrix_of(x),
              transpose ? weight.transposed() : weight, output(launch), columns,
              Matrix{launch.inputs.size() > 2 ? input(launch, 2) : nullptr, 0}});
  };
}

Kernel linear(const KernelSpec& spec, Workers& workers) {
  return times_weight(spec, workers, !spec.attributes.flag("transposed"));
}

Kernel linear_grad_input(const KernelSpec& spec, Workers& workers) {
  return times_weight(spec, workers, spec.attributes.flag("transposed"));
}

Kernel linear_grad_weight(const KernelSpec& spec, Workers& workers) {
  return
      [transposed = spec.attributes.flag("transposed"), accumulate = spec.accumulate,
       multiply = Multiplier(spec.outputs[0], kLargestOwnGradient, workers)](const Launch& launch) {
        const Tensor& left = launch.inputs[transposed ? 1 : 0];
        const Tensor& right = launch.inputs[transposed ? 0 : 1];
        const int64_t columns = right.shape.back();
        const Product product{left.shape.back(),
                              columns,
                              leading_elements(left.shape),
                              matrix_of(left).transposed(),
                              matrix_of(right),
                              output(launch),
                              columns};
        multiply(product.adding_to_c(accumulate));
      };
}

constexpr KernelType kKernels[] = {
    {"linear", linear},
    {"linear_grad_input", linear_grad_input},
    {"linear_grad_weight", linear_grad_weight},
};

}  // namespace

KernelTable linear_kernels() {
  return kKernels;
}

}  // namespace sortie::cpu
