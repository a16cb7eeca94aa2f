#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace sortie {

// Numbered like the job format's ElementType.
enum class DType : uint8_t { kF32 = 1, kI64, kBool, kI32, kU8, kF64, kF16, kBF16 };

size_t size_of(DType dtype);

// The first dimension of a tensor that has one row per sample, before the rows are known.
inline constexpr int64_t kBatch = -1;

// Dimensions, held in place so that passing a tensor allocates nothing.
class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  int64_t& operator[](int axis) { return dims_[axis]; }
  int64_t back() const { return dims_[rank_ - 1]; }
  int64_t& back() { return dims_[rank_ - 1]; }
  const int64_t* begin() const { return dims_.data(); }
  const int64_t* end() const { return dims_.data() + rank_; }

  // Throws InputError beyond kMaxRank.
  void push_back(int64_t dim);

  // The product of the dimensions from `axis` on.
  int64_t elements(int axis = 0) const {
    int64_t product = 1;
    for (; axis < rank_; ++axis) product *= dims_[axis];
    return product;
  }

  bool operator==(const Shape&) const = default;

 private:
  std::array<int64_t, kMaxRank> dims_{};
  int rank_ = 0;
};

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// A view of dense, row-major memory that the runtime owns.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  Shape shape;

  size_t bytes() const { return static_cast<size_t>(shape.elements()) * size_of(dtype); }

  template <typename T>
  std::span<T> values() const {
    return {static_cast<T*>(data), bytes() / sizeof(T)};
  }
};

}  // namespace sortie
