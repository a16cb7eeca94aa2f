#include "runtime/cpu/multiplier.h"

#include <algorithm>

#include "base/types.h"
#include "runtime/cpu/thin_product.h"

namespace sortie::cpu {
namespace {

constexpr int64_t kFewestOwnLanes = 8;
constexpr int64_t kAlwaysOwnLanes = 16;  // with AVX-512 it was the faster on every shape tried
// A smaller weight is likely to be in the cache.
constexpr int64_t kSmallestStreamedWeight = 1 << 15;
constexpr int64_t kStrip = 32;
constexpr int64_t kMultiplyAddsPerCost = 16;

// The last unit may be cut short.
Range elements_of(Range units, int64_t unit, int64_t elements) {
  const int64_t begin = units.begin * unit;
  return {begin, std::min(units.end() * unit, elements) - begin};
}

void write_addend(const Product& product) {
  if (product.addend.data == nullptr) {
    std::fill_n(product.c, product.rows * product.columns, 0.0F);
  } else if (product.addend.data != product.c) {
    copy_matrix(product.addend, product.rows, product.columns, product.c, product.c_stride);
  }
}

// How OpenBLAS rounds an element depends on its place in the call, and the number of threads must
// change no bit. So the tiles are fixed, and threads share one only by whole groups of rows.
void multiply_in_tiles(const Blas& blas, const Product& product, Workers& workers) {
  constexpr int64_t kGroupRows = 24;  // a multiple of the rows that any kernel takes at once
  constexpr int64_t kTileGroups = 128;
  constexpr int64_t kMostTileStrips = 24;
  const int64_t groups = divide_up(product.rows, kGroupRows);
  const int64_t strips = divide_up(product.columns, kStrip);
  const int64_t tiles_across = divide_up(strips, kMostTileStrips);
  const int64_t cost =
      kGroupRows * (product.columns / tiles_across) * product.depth / kMultiplyAddsPerCost;
  workers.split(tiles_across * groups, cost, [&](Part part) {
    for (int64_t at = part.begin; at < part.end();) {
      const int64_t first = at % groups;
      const int64_t count =
          std::min({groups - first, kTileGroups - first % kTileGroups, part.end() - at});
      blas.multiply(product.block(
          elements_of({first, count}, kGroupRows, product.rows),
          elements_of(share(strips, tiles_across, at / groups), kStrip, product.columns)));
      at += count;
    }
  });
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
  const bool thin = product.rows <= kMostThinRows && product.a.column_stride == 1 &&
                    product.depth * product.columns >= kSmallestStreamedWeight;
  if (blas_ != nullptr && !thin) return multiply_in_tiles(*blas_, product, *workers_);

  // Each thread reads all of one operand, so the other should be the larger.
  const bool by_rows = product.rows > product.columns;
  const int64_t length = by_rows ? product.rows : product.columns;
  const int64_t breadth = by_rows ? product.columns : product.rows;
  const int64_t cost = kStrip * breadth * product.depth / kMultiplyAddsPerCost;
  workers_->split(divide_up(length, kStrip), cost, [&](Part strips) {
    const Range cut = elements_of(strips, kStrip, length);
    const Product block =
        by_rows ? product.block(cut, {0, breadth}) : product.block({0, breadth}, cut);
    (thin ? multiply_thin : multiply)(block, strips.scratch);
  });
}

}  // namespace sortie::cpu
