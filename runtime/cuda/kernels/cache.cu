// Attention for decoding: a row is one token, and a cache holds the keys and values before it.
#include <cfloat>

#include "runtime/cuda/kernels/common.cuh"
#include "runtime/cuda/kernels/indices.cuh"

namespace sortie::cuda {
namespace {

// Keys start `third` columns into a row of `k`, and values twice as far into one of `v`.
__global__ void store_rows(CheckedCache cache, int64_t stride, int64_t third,
                           Span<const int64_t> lanes, Span<const int64_t> positions,
                           Span<const float> k, Span<const float> v, Span<float> memory,
                           Faults faults) {
  const int64_t size = cache.head_dim;
  for_quads(lanes.size * cache.heads, size, [&](int64_t item, int64_t column) {
    const int64_t row = item / cache.heads;
    const int64_t head = item % cache.heads;
    const CheckedCache::Place place = cache.find(row, lanes, positions, faults);
    if (!place.exists()) return;
    const auto move = [&](Span<const float> source, int64_t from, int64_t to) {
      store(load(source, from + column, from + size), memory, to + column, to + size);
    };
    const int64_t from = row * stride + head * size;
    const int64_t to = cache.start_of(place.lane, head) + place.position * size;
    move(k, from + third, to);
    move(v, from + 2 * third, to + cache.keys_to_values());
  });
}

Kernel cache_store(const KernelSpec& spec, KernelContext& context) {
  return [&context, cache = CheckedCache(spec.outputs[0], context)](const Launch& call) {
    const auto lanes = input<int64_t>(call, 0);
    const int64_t stride = call.inputs[2].shape.back();
    const bool fused = call.inputs.size() == 3;
    launch("cache_store", store_rows,
           blocks_for_quads(lanes.size * cache.heads, cache.head_dim, context), kThreads,
           context.stream(), cache, stride, fused ? stride / 3 : 0, lanes, input<int64_t>(call, 1),
           input(call, 2), input(call, fused ? 2 : 3), output(call), Faults(context));
  };
}

constexpr int kKeysAtOnce = 128;  // and the threads of a block

__device__ float dot(Span<const float> a, int64_t a_at, Span<const float> b, int64_t b_at,
                     int64_t size) {
  float sum = 0;
  for (int64_t i = 0; i < size; i += 4) {
    const Quad left = load(a, a_at + i, a_at + size);
    const Quad right = load(b, b_at + i, b_at + size);
    for (int j = 0; j < 4; ++j) sum = fmaf(left[j], right[j], sum);
  }
  return sum;
}

// One head of one row: where its query, keys and values start, and how many keys it sees.
struct Query {
  int64_t at;
  int64_t keys_at;
  int64_t values_at;
  int64_t seen;
  int64_t size;
  float scale;
};

// Gives thread i column `first` + i of the result, for i below `columns`. With a running softmax,
// each thread scores a key, and then adds up one column for a slice of those keys.
__device__ float attend(const Query& query, int64_t first, int columns, Span<const float> q,
                        Span<const float> memory) {
  __shared__ float exchange[kKeysAtOnce];
  const int thread = static_cast<int>(threadIdx.x);
  const int slices = kKeysAtOnce / columns;
  const int slice = thread / columns;
  const int64_t column = query.values_at + first + thread % columns;
  float largest = -FLT_MAX;
  float total = 0;
  float sum = 0;
  for (int64_t base = 0; base < query.seen; base += kKeysAtOnce) {
    const int64_t count = query.seen - base < kKeysAtOnce ? query.seen - base : kKeysAtOnce;
    const int64_t key = query.keys_at + (base + thread) * query.size;
    const float score =
        thread < count ? query.scale * dot(q, query.at, memory, key, query.size) : -INFINITY;
    const float before = largest;
    largest = fmaxf(largest, block_max(score));
    const float fading = expf(before - largest);
    exchange[thread] = expf(score - largest);
    total = fmaf(total, fading, exchange[thread]);
    sum *= fading;
    __syncthreads();
    for (int i = slice; i < count && slice < slices; i += slices) {
      sum = fmaf(exchange[i], memory[column + (base + i) * query.size], sum);
    }
  }
  total = block_sum(total);  // whose barriers also end the reading of `exchange`
  exchange[thread] = sum;
  __syncthreads();
  for (int other = 1; other < slices && slice == 0; ++other)
    sum += exchange[other * columns + thread];
  return sum / total;
}

__global__ void __launch_bounds__(kKeysAtOnce)
    attend_all(CheckedCache cache, int64_t group, int64_t q_stride, float scale,
               Span<const int64_t> lanes, Span<const int64_t> positions, Span<const float> q,
               Span<const float> memory, Span<float> y, Faults faults) {
  const int64_t size = cache.head_dim;
  const int64_t heads = cache.heads * group;
  for (int64_t item = blockIdx.x; item < lanes.size * heads; item += gridDim.x) {
    const int64_t row = item / heads;
    const int64_t head = item % heads;
    const CheckedCache::Place place = cache.find(row, lanes, positions, faults);
    const int64_t keys_at = cache.start_of(place.lane, head / group);
    const Query query{row * q_stride + head * size, keys_at, keys_at + cache.keys_to_values(),
                      place.position + 1,           size,    scale};
    for (int64_t first = 0; first < size; first += kKeysAtOnce) {
      const int columns = size - first < kKeysAtOnce ? static_cast<int>(size - first) : kKeysAtOnce;
      const float result = place.exists() ? attend(query, first, columns, q, memory) : 0;
      if (static_cast<int>(threadIdx.x) < columns) y[item * size + first + threadIdx.x] = result;
    }
  }
}

Kernel cached_attention(const KernelSpec& spec, KernelContext& context) {
  return [&context, cache = CheckedCache(spec.inputs[3], context),
          group = spec.attributes.integer("group"),
          scale = static_cast<float>(spec.attributes.number("scale"))](const Launch& call) {
    const auto lanes = input<int64_t>(call, 0);
    launch("cached_attention", attend_all, blocks_for(lanes.size * cache.heads * group, 1, context),
           kKeysAtOnce, context.stream(), cache, group, call.inputs[2].shape.back(), scale, lanes,
           input<int64_t>(call, 1), input(call, 2), input(call, 3), output(call), Faults(context));
  };
}

}  // namespace

KernelTable cache_kernels() {
  static constexpr KernelType kKernels[] = {
      {"cache_store", cache_store},
      {"cached_attention", cached_attention},
  };
  return kKernels;
}

}  // namespace sortie::cuda
