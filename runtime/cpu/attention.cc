// Causal attention in tiles, with the running softmax of Dao et al., "FlashAttention". A tile is
// [keys, queries], with a query in each lane: softmax then never sums across a vector, and the
// size of a head need not fit the vectors.
#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/attention.cc"
#include "runtime/cpu/targets.h"

#include "runtime/cpu/dropout-inl.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kQueries = 2 * kLanes;
constexpr int64_t kKeys = 128;

using PerQuery = std::array<float, kQueries>;

struct Settings {
  Settings(const KernelSpec& spec, const KernelSpec::Operand& y)
      : head_dim(spec.attributes.integer("head_dim")),
        group(spec.attributes.integer("group")),
        scale(static_cast<float>(spec.attributes.number("scale"))),
        dropout(spec.attributes),
        y_shard(y.shard) {}

  int64_t head_dim;
  int64_t group;  // how many heads share one of keys and values
  float scale;
  Dropout dropout;
  Shard y_shard;
};

// One head's columns of one sequence: [length, head_dim].
struct Columns {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Matrix from(int64_t index) const { return {row(index), stride}; }
};

// The work on one head of one sequence. A "panel" is [head_dim, kQueries].
class Head {
 public:
  static int64_t scratch_floats(int64_t head_dim) {
    return kProductScratch + (2 * kKeys + 3 * head_dim) * kQueries;
  }

  // `index` counts heads over all sequences, and `lse` is [rows, length, heads].
  Head(const Settings& settings, const StepScalars& now, const Tensor& lse, int64_t index,
       float* scratch)
      : dropout_(settings.dropout),
        scale_(settings.scale),
        size_(settings.head_dim),
        length_(lse.shape[1]),
        heads_(lse.shape[2]),
        group_(settings.group),
        sequence_(index / heads_),
        head_(index % heads_),
        lse_(static_cast<float*>(lse.data) + sequence_ * length_ * heads_ + head_),
        scratch_(scratch),
        scores_(scratch + kProductScratch),
        dscores_(scores_ + kKeys * kQueries),
        q_panel_(dscores_ + kKeys * kQueries),
        dy_panel_(q_panel_ + size_ * kQueries),
        sum_panel_(dy_panel_ + size_ * kQueries) {
    const int64_t whole_head = settings.y_shard.locate(head_ * size_, 1).begin / size_;
    stream_ = random_bits(dropout_.stream(now.step, now.first_row + sequence_), whole_head);
  }

  void forward(const Launch& launch) {
    const auto [q, k, v] = parts_of(launch.inputs);
    const Columns y = columns_of(launch.outputs[0], head_);
    for (int64_t first = 0; first < length_; first += kQueries) {
      const Range queries{first, std::min(kQueries, length_ - first)};
      load_queries(q, queries);
      PerQuery largest;
      largest.fill(std::numeric_limits<float>::lowest());
      PerQuery sum{};
      for (int64_t key = 0; key < queries.end(); key += kKeys) {
        const Range keys{key, std::min(kKeys, queries.end() - key)};
        score(k, keys, first);
        continue_softmax(keys, largest, sum);
        if (dropout_.active()) drop(scores_, keys, first);
        add_to_panel(v, keys, scores_);
      }
      for (int64_t i = 0; i < queries.size; ++i) {
        lse_[(first + i) * heads_] = largest[i] + std::log(sum[i]);
      }
      for (int64_t lane = 0; lane < kQueries; lane += kLanes) {
        scale_lanes(sum_panel_ + lane, all(1) / load(&sum[lane]));
      }
      store_panel(y, queries);
    }
  }

  void backward(const Launch& launch) {
    const Columns dy = columns_of(launch.inputs[0], head_);
    const Columns y = columns_of(launch.inputs[1], head_);
    const auto [q, k, v] = parts_of(launch.inputs.subspan(3));
    const auto [dq, dk, dv] = parts_of(launch.outputs);
    // The last queries see every key, so going backwards a group's first round can overwrite dk
    // and dv.
    for (int64_t first = (length_ - 1) / kQueries * kQueries; first >= 0; first -= kQueries) {
      const Range queries{first, std::min(kQueries, length_ - first)};
      load_queries(q, queries);
      load_panel(dy, queries, dy_panel_);
      const PerQuery mean_gradient = dot_with_dy(y, queries);
      PerQuery lse{};
      for (int64_t i = 0; i < queries.size; ++i) lse[i] = lse_[(first + i) * heads_];

      for (int64_t key = 0; key < queries.end(); key += kKeys) {
        const Range keys{key, std::min(kKeys, queries.end() - key)};
        score(k, keys, first);
        times_panel(v, keys, dy_panel_, dscores_);
        if (dropout_.active()) drop(dscores_, keys, first);
        differentiate_softmax(keys, lse, mean_gradient);
        if (dropout_.active()) drop(scores_, keys, first);
        add_to_keys(scores_, keys, dy, queries, dv);
        add_to_keys(dscores_, keys, q, queries, dk);
        add_to_panel(k, keys, dscores_);
      }
      store_panel(dq, queries);
    }
  }

 private:
  Columns columns_of(const Tensor& tensor, int64_t head) const {
    const int64_t stride = tensor.shape.back();
    return {static_cast<float*>(tensor.data) + sequence_ * length_ * stride + head * size_, stride};
  }

  // Of q, k and v, whether they are one tensor or three.
  std::array<Columns, 3> parts_of(std::span<const Tensor> qkv) const {
    const Columns q = columns_of(qkv[0], head_);
    if (qkv.size() == 1) {
      return {q, columns_of(qkv[0], heads_ + head_), columns_of(qkv[0], 2 * heads_ + head_)};
    }
    return {q, columns_of(qkv[1], head_ / group_), columns_of(qkv[2], head_ / group_)};
  }

  void load_panel(const Columns& from, Range queries, float* panel) const {
    if (queries.size < kQueries) std::fill_n(panel, size_ * kQueries, 0.0F);
    copy_matrix(from.from(queries.begin).transposed(), size_, queries.size, panel, kQueries);
  }

  void store_panel(const Columns& to, Range queries) const {
    copy_matrix(Matrix{sum_panel_, kQueries}.transposed(), queries.size, size_,
                to.row(queries.begin), to.stride);
  }

  HWY_INLINE void scale_lanes(float* lanes, Floats factor) const {
    for (const float* end = lanes + size_ * kQueries; lanes < end; lanes += kQueries) {
      store(load(lanes) * factor, lanes);
    }
  }

  void load_queries(const Columns& q, Range queries) const {
    load_panel(q, queries, q_panel_);
    for (int64_t lane = 0; lane < kQueries; lane += kLanes) {
      scale_lanes(q_panel_ + lane, all(scale_));
    }
  }

  // tile = rows[keys] panel
  void times_panel(const Columns& rows, Range keys, const float* panel, float* tile) const {
    multiply({keys.size, kQueries, size_, rows.from(keys.begin), {panel, kQueries}, tile, kQueries},
             scratch_);
  }

  // sum_panel += rows[keys]' tile
  void add_to_panel(const Columns& rows, Range keys, const float* tile) const {
    const Product product{
        size_,      kQueries, keys.size, rows.from(keys.begin).transposed(), {tile, kQueries},
        sum_panel_, kQueries};
    multiply(product.adding_to_c(keys.begin > 0), scratch_);
  }

  // sums[keys] += tile rows[queries]
  void add_to_keys(const float* tile, Range keys, const Columns& rows, Range queries,
                   const Columns& sums) const {
    const Product product{keys.size,
                          size_,
                          queries.size,
                          {tile, kQueries},
                          rows.from(queries.begin),
                          sums.row(keys.begin),
                          sums.stride};
    multiply(product.adding_to_c(queries.end() < length_ || head_ % group_ > 0), scratch_);
  }

  void score(const Columns& k, Range keys, int64_t first_query) const {
    times_panel(k, keys, q_panel_, scores_);
    const Floats hidden = all(-std::numeric_limits<float>::infinity());
    for (int64_t key = std::max(keys.begin, first_query + 1); key < keys.end(); ++key) {
      float* row = scores_ + (key - keys.begin) * kQueries;
      for (int64_t lane = 0; lane < kQueries && lane < key - first_query; lane += kLanes) {
        const auto earlier = hn::FirstN(kF32, std::min(key - first_query - lane, kLanes));
        store(hn::IfThenElse(earlier, hidden, load(row + lane)), row + lane);
      }
    }
  }

  // Turns the scores into weights relative to the largest score so far, and rescales what earlier
  // keys have added up.
  void continue_softmax(Range keys, PerQuery& largest, PerQuery& sum) const {
    for (int64_t lane = 0; lane < kQueries; lane += kLanes) {
      float* const begin = scores_ + lane;
      const float* const end = begin + keys.size * kQueries;
      const Floats before = load(&largest[lane]);
      Floats now = before;
      for (const float* at = begin; at < end; at += kQueries) now = hn::Max(now, load(at));

      const Floats fading = exp_nonpositive(before - now);
      if (keys.begin > 0) scale_lanes(sum_panel_ + lane, fading);
      Floats total = load(&sum[lane]) * fading;
      for (float* at = begin; at < end; at += kQueries) {
        const Floats weight = exp_nonpositive(load(at) - now);
        store(weight, at);
        total += weight;
      }
      store(now, &largest[lane]);
      store(total, &sum[lane]);
    }
  }

  // y . dy is the mean of the probabilities' gradients, weighted by the probabilities.
  PerQuery dot_with_dy(const Columns& y, Range queries) const {
    load_panel(y, queries, sum_panel_);
    PerQuery dots;
    for (int64_t lane = 0; lane < kQueries; lane += kLanes) {
      Floats dot = all(0);
      for (int64_t at = lane; at < size_ * kQueries; at += kQueries) {
        dot = hn::MulAdd(load(sum_panel_ + at), load(dy_panel_ + at), dot);
      }
      store(dot, &dots[lane]);
    }
    return dots;
  }

  // Turns the scores into probabilities, and the probabilities' gradients into those of q . k.
  void differentiate_softmax(Range keys, const PerQuery& lse, const PerQuery& mean_gradient) const {
    float* const scores = scores_;
    float* const dscores = dscores_;
    const Floats scale = all(scale_);
    for (int64_t lane = 0; lane < kQueries; lane += kLanes) {
      const Floats shift = load(&lse[lane]);
      const Floats mean = load(&mean_gradient[lane]);
      for (int64_t at = lane; at < keys.size * kQueries; at += kQueries) {
        const Floats probability = exp_nonpositive(load(scores + at) - shift);
        store(probability, scores + at);
        store(probability * ((load(dscores + at) - mean) * scale), dscores + at);
      }
    }
  }

  void drop(float* tile, Range keys, int64_t first_query) const {
    for (int64_t key = keys.begin; key < keys.end(); ++key, tile += kQueries) {
      const uint64_t stream = random_bits(stream_, key);
      for (int64_t lane = 0; lane < kQueries; lane += kLanes) {
        store(load(tile + lane) * dropout_.factors(stream, first_query + lane), tile + lane);
      }
    }
  }

  Dropout dropout_;
  float scale_;
  int64_t size_;
  int64_t length_;
  int64_t heads_;
  int64_t group_;
  int64_t sequence_;
  int64_t head_;
  uint64_t stream_;
  float* lse_;
  float* scratch_;
  float* scores_;
  float* dscores_;
  float* q_panel_;
  float* dy_panel_;
  float* sum_panel_;  // of y, or of dq
};

// A thread takes whole groups, as their heads add to the same gradients.
void for_heads(const Settings& settings, const Launch& launch, const Tensor& lse, Workers& workers,
               void (Head::*pass)(const Launch&)) {
  const int64_t length = lse.shape[1];
  if (length == 0) return;
  const int64_t group = settings.group;
  const int64_t cost = group * length * length * settings.head_dim / 8;
  workers.split(lse.shape[0] * lse.shape[2] / group, cost, [&](Part groups) {
    for (int64_t index = groups.begin * group; index < groups.end() * group; ++index) {
      (Head(settings, workers.scalars, lse, index, groups.scratch).*pass)(launch);
    }
  });
}

Kernel causal_attention(const KernelSpec& spec, Workers& workers) {
  const Settings settings(spec, spec.outputs[0]);
  workers.reserve_scratch(Head::scratch_floats(settings.head_dim));
  return [&workers, settings](const Launch& launch) {
    for_heads(settings, launch, launch.outputs[1], workers, &Head::forward);
  };
}

Kernel causal_attention_grad(const KernelSpec& spec, Workers& workers) {
  const Settings settings(spec, spec.inputs[1]);
  workers.reserve_scratch(Head::scratch_floats(settings.head_dim));
  return [&workers, settings](const Launch& launch) {
    for_heads(settings, launch, launch.inputs[2], workers, &Head::backward);
  };
}

KernelTable kernels() {
  static constexpr KernelType kKernels[] = {
      {"causal_attention", causal_attention},
      {"causal_attention_grad", causal_attention_grad},
  };
  return kKernels;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(kernels);

KernelTable attention_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace sortie::cpu
#endif
