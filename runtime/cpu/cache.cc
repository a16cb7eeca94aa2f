// Attention for decoding: a row is one token, and a cache holds the keys and values before it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/product.h"
#include "runtime/cpu/thin_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/cache.cc"
#include "runtime/cpu/targets.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

Kernel cache_store(const KernelSpec& spec, Workers&) {
  return [cache = Cache(spec.outputs[0])](const Launch& launch) {
    const int64_t size = cache.head_dim;
    const int64_t stride = launch.inputs[2].shape.back();
    const bool fused = launch.inputs.size() == 3;
    for (int64_t row = 0; row < launch.inputs[0].shape[0]; ++row) {
      const int64_t lane = cache.lane(launch, row);
      float* place = output(launch) + cache.position(launch, row) * size;
      const float* k = input(launch, 2) + row * stride + (fused ? stride / 3 : 0);
      const float* v = fused ? k + stride / 3 : input(launch, 3) + row * stride;
      for (int64_t head = 0; head < cache.heads; ++head) {
        float* key = place + cache.start_of(lane, head);
        std::copy_n(k + head * size, size, key);
        std::copy_n(v + head * size, size, key + cache.keys_to_values());
      }
    }
  };
}

// Softmax over the first `seen` of `keys` scores. The others become 0.
void softmax(float* scores, int64_t seen, int64_t keys, float scale) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Floats largest = all(kLowest);
  for_vectors({0, seen}, [&](auto place) HWY_ATTR {
    const Floats scaled = place.read(scores) * all(scale);
    place.write(scaled, scores);
    largest = hn::Max(largest, place.padded(scaled, kLowest));
  });
  largest = hn::MaxOfLanes(kF32, largest);
  const double total = sum_over({0, seen}, [&](auto place) HWY_ATTR {
    const Floats weight = exp_nonpositive(place.read(scores) - largest);
    place.write(weight, scores);
    return weight;
  });
  const Floats share = all(static_cast<float>(1 / total));
  for_vectors({0, seen},
              [&](auto place) HWY_ATTR { place.write(place.read(scores) * share, scores); });
  std::fill(scores + seen, scores + keys, 0.0F);
}

// A "query" is one head of one row, and those of a head of the cache are numbered by row, then
// within their group. Neighbours of one lane make a tile, which reads its keys and values once.
class Attention {
 public:
  explicit Attention(const KernelSpec& spec)
      : cache_(spec.inputs[3]),
        group_(spec.attributes.integer("group")),
        scale_(static_cast<float>(spec.attributes.number("scale"))),
        most_queries_(std::clamp(kMostScores / cache_.length, kFewestQueries, kMostQueries)) {}

  int64_t scratch_floats() const {
    return kProductScratch + most_queries_ * (cache_.head_dim + cache_.length);
  }

  void operator()(const Launch& launch, Workers& workers) const {
    const int64_t rows = launch.inputs[0].shape[0];
    if (rows == 0) return;
    int64_t keys = 0;
    for (int64_t row = 0; row < rows; ++row) keys += cache_.position(launch, row) + 1;
    const int64_t per_head = rows * group_;
    workers.split(cache_.heads * per_head, 2 * cache_.head_dim * keys / rows, [&](Part part) {
      // A part takes the tiles that begin in it: one that it cut short would round differently.
      for (int64_t at = part.begin - part.begin % per_head; at < part.end();) {
        const int64_t first = at % per_head;
        const Range queries = tile_from(launch, {first, per_head - first});
        if (at >= part.begin) attend(launch, at / per_head, queries, part.scratch);
        at += queries.size;
      }
    });
  }

 private:
  static constexpr int64_t kMostScores = 1 << 16;
  static constexpr int64_t kMostThinQueries = 4;
  static constexpr int64_t kFewestQueries = 8;
  static constexpr int64_t kMostQueries = 48;

  Range tile_from(const Launch& launch, Range left) const {
    const int64_t lane = cache_.lane(launch, left.begin / group_);
    Range tile{left.begin, 1};
    while (tile.size < std::min(left.size, most_queries_) &&
           cache_.lane(launch, tile.end() / group_) == lane) {
      ++tile.size;
    }
    return tile;
  }

  void attend(const Launch& launch, int64_t head, Range queries, float* scratch) const {
    const int64_t size = cache_.head_dim;
    float* panel = scratch + kProductScratch;  // of the queries, then of their results
    float* scores = panel + most_queries_ * size;
    const auto place_in = [&](const Tensor& tensor, int64_t i) {
      const int64_t query = queries.begin + i;
      return static_cast<float*>(tensor.data) + query / group_ * tensor.shape.back() +
             (head * group_ + query % group_) * size;
    };
    const auto seen_by = [&](int64_t i) {
      return cache_.position(launch, (queries.begin + i) / group_) + 1;
    };

    int64_t keys = 0;
    for (int64_t i = 0; i < queries.size; ++i) {
      std::copy_n(place_in(launch.inputs[2], i), size, panel + i * size);
      keys = std::max(keys, seen_by(i));
    }
    const int64_t lane = cache_.lane(launch, queries.begin / group_);
    const Matrix k{input(launch, 3) + cache_.start_of(lane, head), size};
    const Matrix v{k.data + cache_.keys_to_values(), size};
    const auto times = queries.size <= kMostThinQueries ? multiply_thin : multiply;
    times({queries.size, keys, size, {panel, size}, k.transposed(), scores, keys}, scratch);
    for (int64_t i = 0; i < queries.size; ++i) softmax(scores + i * keys, seen_by(i), keys, scale_);
    times({queries.size, size, keys, {scores, keys}, v, panel, size}, scratch);
    for (int64_t i = 0; i < queries.size; ++i) {
      std::copy_n(panel + i * size, size, place_in(launch.outputs[0], i));
    }
  }

  Cache cache_;
  int64_t group_;
  float scale_;
  int64_t most_queries_;
};

Kernel cached_attention(const KernelSpec& spec, Workers& workers) {
  const Attention attention(spec);
  workers.reserve_scratch(attention.scratch_floats());
  return [&workers, attention](const Launch& launch) { attention(launch, workers); };
}

KernelTable kernels() {
  static constexpr KernelType kKernels[] = {
      {"cache_store", cache_store},
      {"cached_attention", cached_attention},
  };
  return kKernels;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(kernels);

KernelTable cache_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace sortie::cpu
#endif
