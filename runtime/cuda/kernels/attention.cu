// Causal attention as batched products with a softmax between them. Heads are packed a group at a
// time, and a block of queries meets only the keys up to its last. Scores therefore never fill a
// square, and backward computes them again instead of keeping them.
#include <cfloat>

#include "runtime/cuda/kernels/packing.cuh"

namespace sortie::cuda {
namespace {

// A smaller block skips more masked scores, but adds to all of dk and dv more often.
constexpr int64_t kMostQueries = 256;
constexpr int64_t kFewestQueries = 32;

// A warp takes a row of scores, and padding makes the rows fill whole blocks.
constexpr int kRowsPerBlock = kThreads / kWarp;
static_assert(kPadding % kRowsPerBlock == 0);

// The scores [heads.size, queries.size, keys()] of some heads and queries.
struct Tile {
  int64_t length;
  int64_t head_dim;
  int64_t heads_per_sequence;
  int64_t sharing;           // how many heads have the same keys and values
  int64_t first_whole_head;  // this rank's first, among those of all ranks
  float scale;
  Dropout dropout;
  Span<const StepScalars> now;
  Range heads = {};    // counted over all sequences
  Range queries = {};  // padded, so the last may not exist

  constexpr int64_t keys() const { return queries.begin + queries.size; }
  template <typename Visit>
  void for_each_span(Visit visit) const {
    visit(now);
  }
  dim3 grid() const {
    return {static_cast<unsigned>(queries.size / kRowsPerBlock), static_cast<unsigned>(heads.size)};
  }
};

// The calling warp's row of a tile.
class ScoreRow {
 public:
  __device__ explicit ScoreRow(const Tile& tile) : dropout_(tile.dropout), scale_(tile.scale) {
    const int64_t within = blockIdx.x * kRowsPerBlock + threadIdx.x / kWarp;
    const int64_t sequence = (tile.heads.begin + blockIdx.y) / tile.heads_per_sequence;
    const int64_t head = (tile.heads.begin + blockIdx.y) % tile.heads_per_sequence;
    query_ = tile.queries.begin + within;
    visible_ = query_ < tile.length ? query_ + 1 : 0;
    start_ = (blockIdx.y * tile.queries.size + within) * tile.keys();
    index_ = (sequence * tile.length + query_) * tile.heads_per_sequence + head;
    if (dropout_.active()) {
      stream_ = random_bits(dropout_.stream(tile.now[0].step, tile.now[0].first_row + sequence),
                            tile.first_whole_head + head);
    }
  }

  __device__ static int64_t lane() { return threadIdx.x % kWarp; }
  __device__ int64_t query() const { return query_; }
  __device__ int64_t index() const { return index_; }  // in lse
  __device__ int64_t at(int64_t key) const { return start_ + key; }
  __device__ bool sees(int64_t key) const { return key < visible_; }

  // Of four keys. A masked score is replaced, so that a later key's NaN cannot reach this query.
  __device__ Quad scores(Span<const float> products, int64_t key) const {
    Quad quad = load_packed(products, at(key));
    for (int i = 0; i < 4; ++i) quad[i] = sees(key + i) ? quad[i] * scale_ : -INFINITY;
    return quad;
  }

  __device__ float dropout_factor(int64_t key) const {
    return dropout_.active() ? dropout_.factor(random_bits(stream_, key), query_) : 1.0F;
  }

 private:
  Dropout dropout_;
  float scale_;
  int64_t query_;
  int64_t visible_;
  int64_t start_;
  int64_t index_;
  uint64_t stream_ = 0;
};

// Turns q . k into probabilities, after dropout.
template <typename T>
__global__ void softmax_kernel(Tile tile, Span<const float> products, Span<T> probabilities,
                               Span<float> lse) {
  const ScoreRow row(tile);
  float lane_largest = -FLT_MAX;
  float lane_sum = 0;
  for (int64_t key = 4 * ScoreRow::lane(); row.sees(key); key += 4 * kWarp) {
    const Quad scores = row.scores(products, key);
    const float before = lane_largest;
    for (int i = 0; i < 4; ++i) lane_largest = fmaxf(lane_largest, scores[i]);
    lane_sum *= expf(before - lane_largest);
    for (int i = 0; i < 4; ++i) lane_sum += expf(scores[i] - lane_largest);
  }
  const float largest = warp_max(lane_largest);
  const float sum = warp_sum(lane_sum * expf(lane_largest - largest));
  if (ScoreRow::lane() == 0 && row.sees(0)) lse[row.index()] = largest + logf(sum);

  const float share = row.sees(0) ? 1 / sum : 0;
  for (int64_t key = 4 * ScoreRow::lane(); key < tile.keys(); key += 4 * kWarp) {
    Quad quad{};
    if (row.sees(key)) {
      const Quad scores = row.scores(products, key);
      for (int i = 0; i < 4; ++i) {
        if (!row.sees(key + i)) continue;
        quad[i] = expf(scores[i] - largest) * share * row.dropout_factor(key + i);
      }
    }
    store_packed(quad, probabilities, row.at(key));
  }
}

// From q . k and dy . v, gives the probabilities after dropout and the gradients of q . k.
template <typename T>
__global__ void softmax_grad_kernel(Tile tile, Span<const float> products,
                                    Span<const float> dprobabilities, Span<const float> lse,
                                    Span<const float> y, Span<const T> packed_dy,
                                    Span<T> probabilities, Span<T> dproducts) {
  const ScoreRow row(tile);
  // y . dy is the mean of the probabilities' gradients, weighted by the probabilities. It takes dy
  // as rounded for those gradients, so that the rounding cancels in their difference.
  const int64_t dy_row = (blockIdx.y * padded(tile.length) + row.query()) * padded(tile.head_dim);
  float mean = 0;
  for (int64_t i = ScoreRow::lane(); i < tile.head_dim && row.sees(0); i += kWarp) {
    mean += y[row.index() * tile.head_dim + i] * number_in(packed_dy[dy_row + i]);
  }
  mean = warp_sum(mean);
  const float shift = row.sees(0) ? lse[row.index()] : 0;

  for (int64_t key = 4 * ScoreRow::lane(); key < tile.keys(); key += 4 * kWarp) {
    Quad kept{};
    Quad gradient{};
    if (row.sees(key)) {
      const Quad scores = row.scores(products, key);
      const Quad dkept = load_packed(dprobabilities, row.at(key));
      for (int i = 0; i < 4; ++i) {
        if (!row.sees(key + i)) continue;
        const float probability = expf(scores[i] - shift);
        const float factor = row.dropout_factor(key + i);
        kept[i] = probability * factor;
        gradient[i] = probability * ((dkept[i] * factor - mean) * tile.scale);
      }
    }
    store_packed(kept, probabilities, row.at(key));
    store_packed(gradient, dproducts, row.at(key));
  }
}

Tile tile_of(const KernelSpec& spec, const Shard& y, const KernelContext& context) {
  const int64_t head_dim = spec.attributes.integer("head_dim");
  const int64_t heads = y.local()[2] / head_dim;
  return {.length = y.local()[1],
          .head_dim = head_dim,
          .heads_per_sequence = heads,
          .sharing = spec.attributes.integer("group"),
          .first_whole_head = heads == 0 ? 0 : y.locate(0, 1).begin / head_dim,
          .scale = static_cast<float>(spec.attributes.number("scale")),
          .dropout = Dropout(spec.attributes),
          .now = scalars_of(context)};
}

// Cuts up the scratch of `count` heads.
struct Room {
  Carver carver;
  int64_t count;
  int64_t length;
  int64_t head_dim;
  int64_t block;

  template <typename T>
  Packed<T> heads() {
    return carver.take<T>(length, head_dim, count);
  }

  // For the largest tile. A smaller one lies densely at its start.
  template <typename T>
  Packed<T> scores() {
    return carver.take<T>(block, length, count);
  }
};

template <typename T>
struct Forward {
  Room room;
  Packed<T> q = room.heads<T>();
  Packed<T> k = room.heads<T>();
  Packed<T> v = room.heads<T>();
  Packed<float> y = room.heads<float>();
  Packed<float> products = room.scores<float>();
  Packed<T> probabilities = room.scores<T>();
};

template <typename T>
struct Backward {
  Room room;
  Packed<T> q = room.heads<T>();
  Packed<T> k = room.heads<T>();
  Packed<T> v = room.heads<T>();
  Packed<T> dy = room.heads<T>();
  Packed<float> dq = room.heads<float>();
  Packed<float> dk = room.heads<float>();
  Packed<float> dv = room.heads<float>();
  Packed<float> products = room.scores<float>();
  Packed<float> dprobabilities = room.scores<float>();
  Packed<T> probabilities = room.scores<T>();
  Packed<T> dproducts = room.scores<T>();
};

// The work on one group of heads, whose products take operands of type T.
template <typename T>
class Group {
 public:
  Group(const Tile& tile, int64_t block, Products& products, cudaStream_t stream)
      : tile_(tile), block_(block), products_(&products), stream_(stream) {}

  void run(const Launch& call, const Forward<T>& in) {
    pack_part(call.inputs, 0, in.q);
    pack_part(call.inputs, 1, in.k);
    pack_part(call.inputs, 2, in.v);
    for (int64_t first = 0; first < in.q.rows; first += block_) {
      move_to(first);
      score(in.q, in.k, in.products);
      launch("attention softmax", softmax_kernel<T>, tile_.grid(), kThreads, stream_, tile_,
             in.products.values, in.probabilities.values, output(call, 1));
      sum_over_keys(in.probabilities, in.v, in.y);
    }
    unpack(in.y, {}, output(call), window_of(call.outputs[0]), false, stream_);
  }

  void run(const Launch& call, const Backward<T>& in) {
    pack(input(call, 0), window_of(call.inputs[0]), in.dy, stream_);
    pack_part(call.inputs.subspan(3), 0, in.q);
    pack_part(call.inputs.subspan(3), 1, in.k);
    pack_part(call.inputs.subspan(3), 2, in.v);
    // The last queries see every key, so going backwards the first round can overwrite dk and dv.
    for (int64_t first = (in.q.rows - 1) / block_ * block_; first >= 0; first -= block_) {
      move_to(first);
      score(in.q, in.k, in.products);
      score(in.dy, in.v, in.dprobabilities);
      launch("attention softmax gradient", softmax_grad_kernel<T>, tile_.grid(), kThreads, stream_,
             tile_, in.products.values, in.dprobabilities.values, input(call, 2), input(call, 1),
             in.dy.values, in.probabilities.values, in.dproducts.values);
      sum_over_queries(in.probabilities, in.dy, in.dv);
      sum_over_queries(in.dproducts, in.q, in.dk);
      sum_over_keys(in.dproducts, in.k, in.dq);
    }
    unpack_part(in.dq, call.outputs, 0);
    unpack_part(in.dk, call.outputs, 1);
    unpack_part(in.dv, call.outputs, 2);
  }

 private:
  int64_t queries() const { return tile_.queries.size; }
  int64_t keys() const { return tile_.keys(); }

  void move_to(int64_t first) {
    tile_.queries = {first, std::min(block_, padded(tile_.length) - first)};
  }

  Window window_of(const Tensor& tensor, int64_t third = 0) const {
    return {.rows = tile_.length,
            .columns = tile_.head_dim,
            .stride = tensor.shape.back(),
            .offset = third * tile_.heads_per_sequence * tile_.head_dim,
            .abreast = tile_.heads_per_sequence,
            .matrices = tile_.heads};
  }

  // Parts 0 to 2 are q, k and v, whether they are one tensor or three.
  Window window_of(std::span<const Tensor> qkv, int part) const {
    if (qkv.size() == 1) return window_of(qkv[0], part);
    Window window = window_of(qkv[part]);
    window.repeats = part == 0 ? 1 : tile_.sharing;
    window.abreast /= window.repeats;
    return window;
  }

  void pack_part(std::span<const Tensor> qkv, int part, const Packed<T>& to) const {
    pack(span_of<const float>(qkv[part % qkv.size()]), window_of(qkv, part), to, stream_);
  }

  void unpack_part(const Packed<float>& from, std::span<const Tensor> qkv, int part) const {
    unpack(from, {}, span_of<float>(qkv[part % qkv.size()]), window_of(qkv, part), false, stream_);
  }

  Matrix matrix_of_tile(const Packed<T>& tile) const {
    return {tile.row(0), keys(), queries() * keys()};
  }

  // tile = of_queries[queries] of_keys[keys]'
  void score(const Packed<T>& of_queries, const Packed<T>& of_keys,
             const Packed<float>& tile) const {
    products_->multiply({queries(), keys(), of_keys.columns, of_queries.from(tile_.queries.begin),
                         of_keys.from().transposed(), tile.row(0), keys(), tile_.heads.size,
                         queries() * keys()});
  }

  // sums[queries] = tile of_keys[keys]
  void sum_over_keys(const Packed<T>& tile, const Packed<T>& of_keys,
                     const Packed<float>& sums) const {
    products_->multiply({queries(), sums.columns, keys(), matrix_of_tile(tile), of_keys.from(),
                         sums.row(tile_.queries.begin), sums.columns, tile_.heads.size,
                         sums.batch_stride()});
  }

  // sums[keys] += tile' of_queries[queries]
  void sum_over_queries(const Packed<T>& tile, const Packed<T>& of_queries,
                        const Packed<float>& sums) const {
    products_->multiply({keys(), sums.columns, queries(), matrix_of_tile(tile).transposed(),
                         of_queries.from(tile_.queries.begin), sums.row(0), sums.columns,
                         tile_.heads.size, sums.batch_stride(), keys() < sums.rows});
  }

  Tile tile_;
  int64_t block_;
  Products* products_;
  cudaStream_t stream_;
};

// A group has at least one head, with all that share its keys. Where even that outgrows the limit,
// scratch grows in proportion to the length.
template <template <typename> class Pass, typename T>
Kernel in_groups(const KernelSpec& spec, const Shard& y, KernelContext& context) {
  const Tile tile = tile_of(spec, y, context);
  if (tile.length == 0 || tile.heads_per_sequence == 0) return [](const Launch&) {};
  const auto bytes = [&](int64_t heads, int64_t block) {
    return Pass<T>{{Carver(), heads, tile.length, tile.head_dim, block}}.room.carver.bytes();
  };

  const int64_t limit = scratch_limit(spec);
  int64_t block = kMostQueries;
  while (block > kFewestQueries && bytes(tile.sharing, std::min(block, tile.length)) > limit)
    block /= 2;
  block = std::min(block, padded(tile.length));
  const int64_t all_heads = with_rows(y.local(), spec.max_rows)[0] * tile.heads_per_sequence;
  const int64_t most =
      tile.sharing *
      std::max(int64_t{1},
               std::min({limit / bytes(1, block), all_heads, kMostMatrices}) / tile.sharing);
  context.reserve_scratch(bytes(most, block));

  return [tile, block, most, &context, &products = context.products()](const Launch& call) {
    const int64_t heads = call.inputs[0].shape[0] * tile.heads_per_sequence;
    const int64_t groups = divide_up(heads, most);
    Tile mine = tile;
    mine.length = call.inputs[0].shape[1];  // a sequence may be cut
    const int64_t queries = std::min(block, padded(mine.length));
    for (int64_t index = 0; index < groups; ++index) {
      const Range kv_heads = share(heads / tile.sharing, groups, index);
      mine.heads = {kv_heads.begin * tile.sharing, kv_heads.size * tile.sharing};
      const Room room{Carver(context.scratch()), mine.heads.size, mine.length, tile.head_dim,
                      queries};
      Group<T>(mine, queries, products, context.stream()).run(call, Pass<T>{room});
    }
  };
}

Kernel causal_attention(const KernelSpec& spec, KernelContext& context) {
  const Shard& y = spec.outputs[0].shard;
  return context.precision() == Precision::kBf16 ? in_groups<Forward, BFloat16>(spec, y, context)
                                                 : in_groups<Forward, float>(spec, y, context);
}

Kernel causal_attention_grad(const KernelSpec& spec, KernelContext& context) {
  const Shard& y = spec.inputs[1].shard;
  return context.precision() == Precision::kBf16 ? in_groups<Backward, BFloat16>(spec, y, context)
                                                 : in_groups<Backward, float>(spec, y, context);
}

}  // namespace

KernelTable attention_kernels() {
  static constexpr KernelType kKernels[] = {
      {"causal_attention", causal_attention},
      {"causal_attention_grad", causal_attention_grad},
  };
  return kKernels;
}

}  // namespace sortie::cuda
