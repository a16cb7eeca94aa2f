#include "runtime/cpu/multiplier.h"

#include <algorithm>

#include "base/types.h"
#include "runtime/cpu/thin_product.h"

namespace sortie::cpu {
namespace {

constexpr int64_t kFewestOwnLanes = 8;
constexpr int64_t kAlwaysOwnLanes = 16;
// A smaller weight is likely to be in the cache.
constexpr int64_t kSmallestStreamedWeight = 1 << 15;

void write_addend(const Product& product) {
  if (product.addend.data == nullptr) {
    std::fill_n(product.c, product.rows * product.columns, 0.0F);
  } else if (product.addend.data != product.c) {
    copy_matrix(product.addend, product.rows, product.columns, product.c, product.c_stride);
  }
}

}  // namespace

Multiplier::Multiplier(const KernelSpec::Operand& weight, int64_t largest_own, Workers& workers)
    : workers_(&workers) {
  const int64_t lanes = vector_lanes();
  const bool large = weight.shard.local().elements() > largest_own;
  if (lanes < kFewestOwnLanes || (large && lanes < kAlwaysOwnLanes)) blas_ = &Blas::get();
  workers.reserve_scratch(kProductScratch);
}

void Multiplier::operator()(const Product& product) const {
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

}  // namespace sortie::cpu
