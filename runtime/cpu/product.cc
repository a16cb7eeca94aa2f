// The blocking is Goto and van de Geijn's: a panel of b stays in the first-level cache while the
// rows of a stream past it from the second. Unlike a BLAS, this copies an operand only where that
// pays, and adds the bias or the old c while a tile is still in registers.
#include "runtime/cpu/product.h"

#include <algorithm>
#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/product.cc"
#include "runtime/cpu/targets.h"

#include <hwy/cache_control.h>

#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

// Twelve sums, two vectors of b and one of a fill the sixteen registers of AVX2.
constexpr int64_t kTileRows = 6;
constexpr int64_t kPanelWidth = 2 * kLanes;
constexpr int64_t kDepthBlock = 256;
constexpr int64_t kRowBlock = 256;
constexpr int64_t kLineFloats = 16;
// Rows that span no more than this cannot crowd one another out of the first-level cache.
constexpr int64_t kCompactFloats = 8 * 1024;
static_assert(kDepthBlock * kPanelWidth + kRowBlock * (kDepthBlock + kLineFloats) <=
              kProductScratch);

#if HWY_TARGET == HWY_SCALAR
constexpr int64_t kSquare = 1;

HWY_INLINE void transpose_square(const float* from, int64_t, float* to, int64_t) {
  *to = *from;
}
#else
constexpr int64_t kSquare = 4;

HWY_INLINE void transpose_square(const float* from, int64_t from_stride, float* to,
                                 int64_t to_stride) {
  const hn::FixedTag<float, kSquare> tag;
  const auto row0 = hn::LoadU(tag, from);
  const auto row1 = hn::LoadU(tag, from + from_stride);
  const auto row2 = hn::LoadU(tag, from + 2 * from_stride);
  const auto row3 = hn::LoadU(tag, from + 3 * from_stride);
  const auto low_even = hn::InterleaveLower(tag, row0, row2);
  const auto low_odd = hn::InterleaveLower(tag, row1, row3);
  const auto high_even = hn::InterleaveUpper(tag, row0, row2);
  const auto high_odd = hn::InterleaveUpper(tag, row1, row3);
  hn::StoreU(hn::InterleaveLower(tag, low_even, low_odd), tag, to);
  hn::StoreU(hn::InterleaveUpper(tag, low_even, low_odd), tag, to + to_stride);
  hn::StoreU(hn::InterleaveLower(tag, high_even, high_odd), tag, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(tag, high_even, high_odd), tag, to + 3 * to_stride);
}
#endif

// `from` is [rows, columns], and `to` [columns, rows].
void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns, float* to,
               int64_t to_stride) {
  const int64_t square_rows = rows - rows % kSquare;
  const int64_t square_columns = columns - columns % kSquare;
  for (int64_t row = 0; row < square_rows; row += kSquare) {
    for (int64_t column = 0; column < square_columns; column += kSquare) {
      transpose_square(from + row * from_stride + column, from_stride,
                       to + column * to_stride + row, to_stride);
    }
  }
  for (int64_t row = square_columns < columns ? 0 : square_rows; row < rows; ++row) {
    for (int64_t column = row < square_rows ? square_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

void copy_strided(const Matrix& source, int64_t rows, int64_t columns, float* target,
                  int64_t stride) {
  if (source.column_stride != 1) {
    transpose(source.data, source.column_stride, columns, rows, target, stride);
    return;
  }
  const Matrix from = source;
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors({0, columns}, [&](auto place) HWY_ATTR {
      place.write(place.read(from.data + row * from.row_stride), target + row * stride);
    });
  }
}

// Computes kRows rows of a panel, from `first` on. The panel's b has kVectors whole vectors in each
// row, even if c has fewer columns.
template <int kRows, int kVectors>
void multiply_tile(const Product& panel, int64_t first) {
  const int64_t a_stride = panel.a.row_stride;
  const int64_t c_stride = panel.c_stride;
  float* c = panel.c + first * c_stride;
  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    hwy::Prefetch(c + row * c_stride);
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] = all(0);
  }

  const float* a = panel.a.data + first * a_stride;
  const float* b = panel.b.data;
  const int64_t a_step = panel.a.column_stride;
  const int64_t b_step = panel.b.row_stride;
  for (int64_t left = panel.depth; left > 0; --left, a += a_step, b += b_step) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = all(a[row * a_stride]);
#pragma GCC unroll 2
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = hn::MulAdd(factor, load(b + vector * kLanes), sums[row][vector]);
      }
    }
  }

  const Matrix addend = panel.addend;
  if (addend.data != nullptr) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] +=
            load(addend.data + (first + row) * addend.row_stride + vector * kLanes);
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int vector = 0; vector < kVectors; ++vector) {
      store(sums[row][vector], c + row * c_stride + vector * kLanes);
    }
  }
}

using Tile = void (*)(const Product& panel, int64_t first);

template <int kVectors>
constexpr std::array<Tile, kTileRows> kTiles{
    multiply_tile<1, kVectors>, multiply_tile<2, kVectors>, multiply_tile<3, kVectors>,
    multiply_tile<4, kVectors>, multiply_tile<5, kVectors>, multiply_tile<6, kVectors>};

// A panel that ends inside a vector goes through a tile of whole ones.
void multiply_ragged_tile(const Product& panel, Range rows, Tile tile) {
  std::array<float, kTileRows * kPanelWidth> whole{};
  Product padded = panel.block(rows, {0, panel.columns});
  float* c = std::exchange(padded.c, whole.data());
  padded.c_stride = kPanelWidth;
  if (padded.addend.data != nullptr) {
    copy_strided(padded.addend, rows.size, panel.columns, whole.data(), kPanelWidth);
    padded = padded.adding_to_c();
  }
  tile(padded, 0);
  copy_strided({whole.data(), kPanelWidth}, rows.size, panel.columns, c, panel.c_stride);
}

void multiply_panel(const Product& panel) {
  const auto& tiles = panel.columns > kLanes ? kTiles<2> : kTiles<1>;
  for (int64_t first = 0; first < panel.rows;) {
    // Fewer than four rows cannot hide the latency of a multiply-add, so the last two tiles share.
    const int64_t left = panel.rows - first;
    const int64_t rows = left <= kTileRows ? left : std::min(kTileRows, (left + 1) / 2);
    if (panel.columns % kLanes == 0) {
      tiles[rows - 1](panel, first);
    } else {
      multiply_ragged_tile(panel, {first, rows}, tiles[rows - 1]);
    }
    first += rows;
  }
}

void multiply_block(Product block, float* scratch) {
  if (block.a.column_stride != 1 && block.depth * block.a.column_stride > kCompactFloats &&
      block.columns > 2 * kPanelWidth) {
    float* packed = scratch + kDepthBlock * kPanelWidth;
    const int64_t stride = block.depth + kLineFloats;
    copy_strided(block.a, block.rows, block.depth, packed, stride);
    block.a = {packed, stride};
  }
  const bool pack_b = block.b.column_stride != 1 ||
                      (block.rows > kTileRows && block.depth * block.b.row_stride > kCompactFloats);
  for (int64_t first = 0; first < block.columns; first += kPanelWidth) {
    Product panel =
        block.block({0, block.rows}, {first, std::min(kPanelWidth, block.columns - first)});
    const bool ragged = panel.columns % kLanes != 0;
    if (ragged) std::fill_n(scratch, panel.depth * kPanelWidth, 0.0F);
    if (pack_b || ragged) {
      copy_strided(panel.b, panel.depth, panel.columns, scratch, kPanelWidth);
      panel.b = {scratch, kPanelWidth};
    }
    multiply_panel(panel);
  }
}

void multiply(const Product& product, float* scratch) {
  for (int64_t row = 0; row < product.rows; row += kRowBlock) {
    const Product rows =
        product.block({row, std::min(kRowBlock, product.rows - row)}, {0, product.columns});
    for (int64_t done = 0; done < product.depth; done += kDepthBlock) {
      Product block = rows.adding_to_c(done > 0);
      block.depth = std::min(kDepthBlock, product.depth - done);
      block.a = rows.a.from(0, done);
      block.b = rows.b.from(done, 0);
      multiply_block(block, scratch);
    }
  }
}

int64_t target() {
  return HWY_TARGET;
}

int64_t lanes() {
  return kLanes;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(multiply);
HWY_EXPORT(copy_strided);
HWY_EXPORT(target);
HWY_EXPORT(lanes);

void multiply(const Product& product, float* scratch) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, scratch);
}

void copy_matrix(const Matrix& source, int64_t rows, int64_t columns, float* target,
                 int64_t stride) {
  HWY_DYNAMIC_DISPATCH(copy_strided)(source, rows, columns, target, stride);
}

std::string_view vector_target() {
  return hwy::TargetName(HWY_DYNAMIC_DISPATCH(target)());
}

int64_t vector_lanes() {
  return HWY_DYNAMIC_DISPATCH(lanes)();
}

}  // namespace sortie::cpu
#endif
