// Matrix products on one thread, for operands that stay in the cache.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/shard.h"

namespace sortie::cpu {

// One of the strides is 1.
struct Matrix {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  const float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  Matrix from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// c [rows, columns] = a [rows, depth] b [depth, columns] + addend. No dimension is 0.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;
  Matrix b;
  float* c = nullptr;
  int64_t c_stride = 0;
  Matrix addend = {};  // nothing, c itself, or a bias with a row stride of 0

  Product adding_to_c(bool adding = true) const {
    Product product = *this;
    if (adding) product.addend = {c, c_stride};
    return product;
  }

  Product block(Range row_range, Range column_range) const {
    return {row_range.size,
            column_range.size,
            depth,
            a.from(row_range.begin, 0),
            b.from(0, column_range.begin),
            c + row_range.begin * c_stride + column_range.begin,
            c_stride,
            addend.data == nullptr ? addend : addend.from(row_range.begin, column_range.begin)};
  }
};

// The floats of scratch that `multiply` needs, whatever the shape.
inline constexpr int64_t kProductScratch = 256 * 1024;

// An element's bits depend only on its own row of a and column of b, so on no cut into blocks.
void multiply(const Product& product, float* scratch);

// `multiply` copies b into panels of so many columns, unless its rows are that close already.
int64_t panel_width();

// Copies `source` [rows, columns] into rows that are `stride` apart.
void copy_matrix(const Matrix& source, int64_t rows, int64_t columns, float* target,
                 int64_t stride);

// The instruction set that Highway chose: "AVX2".
std::string_view vector_target();
int64_t vector_lanes();

}  // namespace sortie::cpu
