// Copies of a product's operands in scratch, in the form that tensor cores want: dense, padded with
// zeros so that every row starts at a multiple of 16 bytes, and rounded to BF16 if that is asked.
#pragma once

#include "runtime/cuda/kernels/common.cuh"
#include "runtime/cuda/products.h"

namespace sortie::cuda {

inline constexpr int64_t kPadding = 8;
inline constexpr int64_t kMostMatrices = 65535;  // a grid's height

constexpr int64_t padded(int64_t size) {
  return round_up(size, kPadding);
}

// What a kernel that works in blocks should fit them into.
inline int64_t scratch_limit(const KernelSpec& spec) {
  return spec.attributes.integer("scratch_limit");
}

// Matrices [rows, columns] within a tensor. They lie `abreast` side by side, as the heads of a
// sequence do, and the next such band starts `rows` further down.
struct Window {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
  int64_t offset = 0;
  int64_t abreast = 1;
  Range matrices = {0, 1};
  // So many neighbouring packed matrices stand for one in the tensor: packing repeats it, and
  // unpacking adds them up. `matrices` counts the packed ones, in whole such groups.
  int64_t repeats = 1;

  // `matrix` counts from the first of `matrices`.
  constexpr int64_t start_of(int64_t matrix, int64_t row) const {
    const int64_t index = (matrices.begin + matrix) / repeats;
    return offset + (index / abreast * rows + row) * stride + index % abreast * columns;
  }
};

// Dense matrices, one after another. Both dimensions are padded.
template <typename T>
struct Packed {
  Span<T> values;
  int64_t rows = 0;
  int64_t columns = 0;

  T* row(int64_t index) const { return values.data + index * columns; }
  int64_t batch_stride() const { return rows * columns; }
  Matrix from(int64_t index = 0) const { return {row(index), columns, batch_stride()}; }
};

// Hands out consecutive parts of the scratch area, or without one only adds up their sizes.
class Carver {
 public:
  explicit Carver(std::byte* area = nullptr) : area_(area) {}

  template <typename T>
  Packed<T> take(int64_t rows, int64_t columns, int64_t matrices = 1) {
    const int64_t size = matrices * padded(rows) * padded(columns);
    T* const data = area_ == nullptr ? nullptr : reinterpret_cast<T*>(area_ + bytes_);
    bytes_ += round_up(size * static_cast<int64_t>(sizeof(T)), 256);
    return {{data, size}, padded(rows), padded(columns)};
  }

  int64_t bytes() const { return bytes_; }

 private:
  std::byte* area_;
  int64_t bytes_ = 0;
};

__device__ inline uint32_t bf16_pair(float first, float second) {
  return uint32_t{BFloat16::nearest(first).bits} | uint32_t{BFloat16::nearest(second).bits} << 16U;
}

// In packed matrices every quad is whole and aligned.
__device__ inline Quad load_packed(Span<const float> array, int64_t at) {
  const float4 wide = array.as<const float4>(at);
  return {{wide.x, wide.y, wide.z, wide.w}};
}
__device__ inline void store_packed(const Quad& quad, Span<float> array, int64_t at) {
  array.as<float4>(at) = float4{quad[0], quad[1], quad[2], quad[3]};
}
__device__ inline void store_packed(const Quad& quad, Span<BFloat16> array, int64_t at) {
  array.as<uint2>(at) = uint2{bf16_pair(quad[0], quad[1]), bf16_pair(quad[2], quad[3])};
}

// `to` has the window's dimensions, padded.
template <typename T>
void pack(Span<const float> tensor, const Window& window, const Packed<T>& to, cudaStream_t stream);

// Writes `from` + `bias` to the window, or adds it. Either may be empty, and then counts as zeros.
void unpack(const Packed<float>& from, Span<const float> bias, Span<float> tensor,
            const Window& window, bool accumulate, cudaStream_t stream);

}  // namespace sortie::cuda
