// What the kernels share: operands, grids, 16-byte accesses and reductions.
//
// No kernel adds floats atomically, and none lets an address decide the order of a sum. The same
// inputs therefore give the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "base/types.h"
#include "runtime/cuda/kernel_context.h"
#include "runtime/cuda/kernels/launch.cuh"
#include "runtime/dropout.h"

namespace sortie::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr int kThreads = 256;  // of a block, unless a kernel has a reason for another size

template <typename T>
Span<T> span_of(const Tensor& tensor) {
  return {static_cast<T*>(tensor.data), static_cast<int64_t>(tensor.bytes() / sizeof(T))};
}

template <typename T = float>
Span<const T> input(const Launch& call, size_t index) {
  return span_of<const T>(call.inputs[index]);
}

template <typename T = float>
Span<T> output(const Launch& call, size_t index = 0) {
  return span_of<T>(call.outputs[index]);
}

template <typename T = float>
Span<T> scratch(const KernelContext& context, int64_t count, size_t byte_offset = 0) {
  return {reinterpret_cast<T*>(context.scratch() + byte_offset), count};
}

// Blocks for `items`, of which a block takes `per_block` at a time. The kernel must stride over the
// rest. The limit is many times what a GPU holds at once, so that the last wave costs little.
inline unsigned blocks_for(int64_t items, int64_t per_block, const KernelContext& context) {
  const int64_t limit = int64_t{64} * context.multiprocessors();
  return static_cast<unsigned>(std::min((items + per_block - 1) / per_block, limit));
}

// For a loop that strides over a one-dimensional grid.
__device__ inline int64_t grid_thread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}
__device__ inline int64_t grid_threads() {
  return static_cast<int64_t>(gridDim.x) * blockDim.x;
}

// Four neighbouring floats, in registers.
struct Quad {
  float values[4];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

template <typename T>
__device__ bool starts_whole_quad(Span<T> array, int64_t at, int64_t end) {
  return at + 4 <= end && reinterpret_cast<uintptr_t>(array.data + at) % sizeof(float4) == 0;
}

// The elements from `at` on, with `padding` for those from `end` on. Alignment decides only how
// they are fetched, so misaligned tensors take the same arithmetic.
__device__ inline Quad load(Span<const float> array, int64_t at, int64_t end, float padding = 0) {
  if (starts_whole_quad(array, at, end)) {
    const float4 wide = array.as<const float4>(at);
    return {{wide.x, wide.y, wide.z, wide.w}};
  }
  Quad quad;
  for (int i = 0; i < 4; ++i) quad[i] = at + i < end ? array[at + i] : padding;
  return quad;
}

__device__ inline void store(const Quad& quad, Span<float> array, int64_t at, int64_t end) {
  if (starts_whole_quad(array, at, end)) {
    array.as<float4>(at) = float4{quad[0], quad[1], quad[2], quad[3]};
    return;
  }
  for (int i = 0; i < 4; ++i) {
    if (at + i < end) array[at + i] = quad[i];
  }
}

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Passes NaN over. A softmax meets it again in its sum.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// All 32 lanes must call these, and all get the same result.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <typename T>
__device__ T warp_sum(T value) {
  return warp_reduce(value, Plus());
}

__device__ inline float warp_max(float value) {
  return warp_reduce(value, Larger());
}

// All threads of a one-dimensional block of whole warps must call these, and all get the same
// result.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

template <typename T>
__device__ T block_sum(T value) {
  return block_reduce(value, Plus());
}

__device__ inline float block_max(float value) {
  return block_reduce(value, Larger());
}

}  // namespace sortie::cuda
