// Helpers for dtypes and shapes that the public API leaves out.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sortie/tensor.h"

namespace sortie {

// As the job format and safetensors spell it: "F32".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

std::string to_string(const Shape& shape);      // [-1, 6]
std::string to_string(const TensorType& type);  // F32 [-1, 6]

inline bool has_rows(const Shape& shape) {
  return shape.rank() > 0 && shape[0] == kBatch;
}

inline Shape with_rows(Shape shape, int64_t rows) {
  if (has_rows(shape)) shape[0] = rows;
  return shape;
}

template <typename Dims>
Shape shape_from(const Dims& dims) {
  Shape shape;
  for (const int64_t dim : dims) shape.push_back(dim);
  return shape;
}

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

// The label that a loss does not count.
inline constexpr int64_t kIgnoredLabel = -100;

}  // namespace sortie
