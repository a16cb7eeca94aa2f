#include "runtime/cuda/kernels/packing.cuh"

namespace sortie::cuda {
namespace {

// A thread writes 16 bytes, and a row of the grid one matrix.
template <typename T>
constexpr int64_t kPerThread = 16 / sizeof(T);

dim3 grid_over(int64_t matrices, int64_t threads_per_matrix) {
  return {static_cast<unsigned>(divide_up(threads_per_matrix, kThreads)),
          static_cast<unsigned>(matrices)};
}

template <typename T>
__global__ void pack_kernel(Span<const float> tensor, Window window, Span<T> packed) {
  const int64_t columns = padded(window.columns);
  const int64_t size = padded(window.rows) * columns;
  const int64_t within = grid_thread() * kPerThread<T>;
  if (within >= size) return;
  const int64_t row = within / columns;
  const int64_t start = window.start_of(blockIdx.y, row);
  const int64_t at = start + within % columns;
  const int64_t end = row < window.rows ? start + window.columns : 0;
  const int64_t to = blockIdx.y * size + within;

  const Quad low = load(tensor, at, end);
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Quad high = load(tensor, at + 4, end);
    packed.template as<uint4>(to) = uint4{bf16_pair(low[0], low[1]), bf16_pair(low[2], low[3]),
                                          bf16_pair(high[0], high[1]), bf16_pair(high[2], high[3])};
  } else {
    store_packed(low, packed, to);
  }
}

// A thread takes four elements of a row. Where rows are not aligned they lie a quarter of the row
// apart, so that a warp still writes whole sectors.
__global__ void unpack_kernel(Span<const float> packed, Span<const float> bias, Span<float> tensor,
                              Window window, bool aligned, bool accumulate) {
  const int64_t quarter = divide_up(window.columns, 4);
  const int64_t row = grid_thread() / quarter;
  if (row >= window.rows) return;
  const int64_t first = grid_thread() % quarter * (aligned ? 4 : 1);
  const int64_t apart = aligned ? 1 : quarter;
  const auto read = [&](Span<const float> array, int64_t start) {
    Quad quad{};
    if (array.size == 0) return quad;
    if (aligned) return load(array, start + first, start + window.columns);
    for (int i = 0; i < 4; ++i) {
      if (first + i * apart < window.columns) quad[i] = array[start + first + i * apart];
    }
    return quad;
  };

  const auto read_packed = [&](int64_t matrix) {
    return read(packed, (matrix * padded(window.rows) + row) * padded(window.columns));
  };
  const int64_t matrix = blockIdx.y * window.repeats;
  const int64_t start = window.start_of(matrix, row);
  Quad sum = read_packed(matrix);
  for (int64_t i = 1; i < window.repeats; ++i) sum = each(Plus(), sum, read_packed(matrix + i));
  const Quad shift = read(bias, 0);
  const Quad before = accumulate ? read(tensor, start) : Quad{};
  for (int i = 0; i < 4; ++i) sum[i] += shift[i] + before[i];

  if (aligned) return store_packed(sum, tensor, start + first);
  for (int i = 0; i < 4; ++i) {
    if (first + i * apart < window.columns) tensor[start + first + i * apart] = sum[i];
  }
}

}  // namespace

template <typename T>
void pack(Span<const float> tensor, const Window& window, const Packed<T>& to,
          cudaStream_t stream) {
  launch("pack", pack_kernel<T>, grid_over(window.matrices.size, to.batch_stride() / kPerThread<T>),
         kThreads, stream, tensor, window, to.values);
}

template void pack(Span<const float>, const Window&, const Packed<float>&, cudaStream_t);
template void pack(Span<const float>, const Window&, const Packed<BFloat16>&, cudaStream_t);

void unpack(const Packed<float>& from, Span<const float> bias, Span<float> tensor,
            const Window& window, bool accumulate, cudaStream_t stream) {
  const bool aligned = (window.columns | window.stride | window.offset) % 4 == 0 &&
                       reinterpret_cast<uintptr_t>(tensor.data) % sizeof(float4) == 0;
  launch(
      "unpack", unpack_kernel,
      grid_over(window.matrices.size / window.repeats, window.rows * divide_up(window.columns, 4)),
      kThreads, stream, from.values, bias, tensor, window, aligned, accumulate);
}

}  // namespace sortie::cuda
