#include "base/types.h"

#include <fmt/core.h>

#include "sortie/errors.h"

namespace sortie {
namespace {

struct DTypeFacts {
  std::string_view name;
  size_t size;
};

// In the order of DType, which counts from 1.
constexpr std::array<DTypeFacts, 8> kDTypes{{
    {"F32", 4},
    {"I64", 8},
    {"BOOL", 1},
    {"I32", 4},
    {"U8", 1},
    {"F64", 8},
    {"F16", 2},
    {"BF16", 2},
}};

const DTypeFacts& facts(DType dtype) {
  return kDTypes.at(static_cast<size_t>(dtype) - 1);
}

}  // namespace

size_t size_of(DType dtype) {
  return facts(dtype).size;
}

std::string_view name_of(DType dtype) {
  return facts(dtype).name;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i + 1);
  }
  return std::nullopt;
}

Shape::Shape(std::initializer_list<int64_t> dims) {
  for (const int64_t dim : dims) push_back(dim);
}

void Shape::push_back(int64_t dim) {
  if (rank_ == kMaxRank) {
    throw InputError(fmt::format("a tensor may have at most {} dimensions", kMaxRank));
  }
  dims_[rank_++] = dim;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t dim : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", dim);
  return "[" + text + "]";
}

std::string to_string(const TensorType& type) {
  return fmt::format("{} {}", name_of(type.dtype), to_string(type.shape));
}

}  // namespace sortie
