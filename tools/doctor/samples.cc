#include "tools/doctor/samples.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/random.h"
#include "runtime/cpu/cpu_device.h"
#include "tools/doctor/lstm_sample.h"
#include "tools/doctor/workbench.h"

namespace sortie::doctor {
namespace {

using enum DType;

constexpr int kMpSize = 2;
constexpr int kMpRank = 1;
constexpr bool kAdds = true;

Array blank(const Shape& shape, DType dtype = kF32) {
  return {dtype, Shard(shape, {}, 1, 0)};
}

// Uninitialized, and of the same type.
Array like(const Array& array) {
  return {array.dtype, array.shard};
}

Attributes with(Attributes attributes, const std::string& name, const Attributes::Value& value) {
  attributes.set(name, value);
  return attributes;
}

class SampleWriter {
 public:
  explicit SampleWriter(const Layout& layout)
      : layout_(layout), width_(layout.activations().back()) {}

  std::vector<Sample> write() && {
    elementwise();
    copies();
    linear();
    layer_norm();
    embedding();
    attention();
    rope();
    sequences();
    decoding();
    losses();
    square_sum();
    optimizers();
    return std::move(samples_);
  }

 private:
  Shape per_token(int64_t values) const { return {kBatch, layout_.length, values}; }

  // `draw` turns a number in [0, 1) into an element.
  template <typename Draw>
  Array random(Array array, const Draw& draw) {
    using Element = decltype(draw(0.0));
    const int64_t count = array.shape(layout_).elements();
    std::vector<std::byte> bytes(count * sizeof(Element));
    ++arrays_;
    for (int64_t i = 0; i < count; ++i) {
      const Element value = draw(static_cast<double>(random_bits(arrays_, i) >> 11U) * 0x1p-53);
      std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
    }
    array.bytes = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
    return array;
  }

  // Off centre by default, so that a long sum does not cancel.
  Array floats(const Shape& shape, double least = -1, double most = 1.25) {
    return random(blank(shape),
                  [&](double unit) { return static_cast<float>(least + unit * (most - least)); });
  }

  Array totals(int64_t count) {
    return random(blank({count}, kF64), [](double unit) { return 1 + 100 * unit; });
  }

  Array indices(double share_ignored) {
    return random(blank({kBatch, layout_.length}, kI64), [&](double unit) {
      const double place = (unit - share_ignored) / (1 - share_ignored);
      return place < 0 ? kIgnoredLabel : static_cast<int64_t>(place * static_cast<double>(width_));
    });
  }

  void kernel(const std::string& type, const std::vector<Array>& inputs,
              const std::vector<Array>& outputs, const Attributes& attributes = {},
              bool accumulate = false) {
    KernelSpec spec{type, attributes, {}, {}, accumulate, layout_.rows, kMpSize, kMpRank};
    for (const Array& array : inputs) spec.inputs.push_back({array.dtype, array.shard});
    for (const Array& array : outputs) spec.outputs.push_back({array.dtype, array.shard});
    const auto prepare = [spec](Device& device, auto from, auto to) -> std::function<void()> {
      return [run = device.make_kernel(spec), launch = Launch{from, to, 3, 5}] { run(launch); };
    };
    const bool multiplies = type.starts_with("linear") || type.starts_with("causal_attention");
    samples_.push_back({type, layout_, inputs, outputs, prepare, multiplies});
  }

  // A kernel that overwrites its output, and again one that adds to it.
  void summing_kernel(const std::string& type, const std::vector<Array>& inputs, const Array& sum,
                      const Attributes& attributes = {}) {
    kernel(type, inputs, {like(sum)}, attributes);
    kernel(type, inputs, {sum}, attributes, kAdds);
  }

  // What the last sample gives on the CPU: a gradient's kernel may rely on its forward's results.
  std::vector<Array> last_outputs() {
    return Workbench(*cpu_, std::span(&samples_.back(), 1)).run(0);
  }

  void elementwise() {
    for (const char* type : {"relu", "tanh", "sigmoid", "gelu", "silu"}) {
      kernel(type, {x_}, {y_});
      kernel(std::string(type) + "_grad", {dy_, x_}, {y_});
    }
    for (const char* type : {"add", "mul"}) {
      kernel(type, {x_, dy_}, {y_});
      kernel(type, {x_, gain_}, {y_});
      kernel(type, {ids_, labels_}, {like(ids_)});
    }
    kernel("swiglu", {x_, dy_}, {y_});
    kernel("swiglu_grad", {dy_, x_, floats(per_token(width_))}, {y_, y_});
    kernel("scale", {x_}, {y_}, {{"factor", -2.5}});
    kernel("average", {x_, dy_}, {y_}, {{"decay", 0.9}});
    kernel("dropout", {x_}, {y_}, {{"p", 0.25}, {"key", int64_t{7}}});
    summing_kernel("sum_to", {x_}, gain_);
    kernel("greater", {x_, gain_}, {blank(per_token(width_), kBool)});
    const Array condition = last_outputs()[0];
    kernel("where", {condition, x_, gain_}, {y_});
    kernel("where_grad", {dy_, condition}, {y_}, {{"branch", true}});
  }

  void copies() {
    kernel("copy", {x_}, {y_});
    kernel("zeros", {x_}, {y_});
    kernel("cast", {labels_}, {blank(ids_.shard.whole())});
    kernel("cast", {x_}, {blank(per_token(width_), kBF16)});

    const Split columns{.axis = 2};
    const int64_t widest = share(width_, kMpSize, 0).size;
    kernel("shard_slice", {x_}, {{kF32, Shard(per_token(width_), columns, kMpSize, kMpRank)}});
    const Array shard = last_outputs()[0];
    Array staging =
        blank({kBatch, kMpSize * layout_.length * widest * int64_t{sizeof(float)}}, kU8);
    staging.bytes = floats(per_token(kMpSize * widest)).bytes;
    kernel("shard_pack", {shard}, {staging});
    kernel("shard_unpack", {staging}, {y_}, {{"axis", int64_t{columns.axis}}});
  }

  void linear() {
    const int64_t outputs = width_ / 2;
    const Array bias = floats({outputs}), dy = floats(per_token(outputs));
    for (const bool transposed : {false, true}) {
      const Attributes order{{"transposed", transposed}};
      const Array weight = floats(transposed ? Shape{width_, outputs} : Shape{outputs, width_});
      kernel("linear", {x_, weight}, {like(dy)}, order);
      kernel("linear", {x_, weight, bias}, {like(dy)}, order);
      kernel("linear_grad_input", {dy, weight}, {y_}, order);
      summing_kernel("linear_grad_weight", {dy, x_}, weight, order);
    }
  }

  void layer_norm() {
    kernel("layer_norm", {x_, gain_, floats({width_})}, {y_, blank(per_token(2))}, {{"eps", 1e-5}});
    const Array stats = last_outputs()[1];
    kernel("layer_norm_grad_input", {dy_, x_, gain_, stats}, {y_});
    summing_kernel("layer_norm_grad_gain", {dy_, x_, stats}, gain_);
    kernel("rms_norm", {x_, gain_}, {y_, like(stats)}, {{"eps", 1e-5}});
    kernel("rms_norm_grad_input", {dy_, x_, gain_, last_outputs()[1]}, {y_});
  }

  void embedding() {
    const Array table = floats({width_, width_});
    kernel("embedding", {ids_, table}, {y_});
    summing_kernel("embedding_grad", {dy_, ids_}, table, {{"padding_index", int64_t{3}}});
    kernel("positions", {ids_}, {like(ids_)});
  }

  void attention() {
    const Attributes plain{{"head_dim", layout_.head_dim}, {"scale", 0.25}, {"key", int64_t{7}}};
    const auto both_ways = [&](std::vector<Array> inputs, const Attributes& attributes) {
      kernel("causal_attention", inputs, {y_, blank(per_token(layout_.heads))}, attributes);
      const std::vector<Array> forward = last_outputs();
      std::vector<Array> gradients(inputs.size());
      std::ranges::transform(inputs, gradients.begin(), like);
      inputs.insert(inputs.begin(), {dy_, forward[0], forward[1]});
      kernel("causal_attention_grad", inputs, gradients, attributes);
    };
    both_ways({floats(per_token(3 * width_))}, with(plain, "p", 0.0));
    both_ways({x_, floats(per_token(width_)), floats(per_token(width_))}, with(plain, "p", 0.25));
    const Shape one_head = per_token(layout_.head_dim);
    both_ways({x_, floats(one_head), floats(one_head)}, with(plain, "group", layout_.heads));
  }

  void rope() {
    const Array x = floats(per_token(2 * width_));
    kernel("rope", {x, ids_}, {like(x)}, {{"head_dim", 2 * layout_.head_dim}});
  }

  // Gives row r the index r / `run` % `limit`.
  Array counting(int64_t run, int64_t limit) {
    int64_t row = 0;
    return random(blank({kBatch}, kI64), [&](double) { return row++ / run % limit; });
  }

  void sequences() {
    const Array lengths = random(blank({kBatch}, kI64), [&](double unit) {
      return static_cast<int64_t>(unit * static_cast<double>(layout_.length + 1));
    });
    kernel("pad", {x_, lengths}, {y_});
    const int64_t hidden = layout_.head_dim;
    const auto small = [&](const Shape& shape) { return floats(shape, -0.2, 0.25); };
    const LstmOperands operands{x_,
                                lengths,
                                small({4 * hidden, width_}),
                                small({4 * hidden, hidden}),
                                small({4 * hidden}),
                                floats(per_token(hidden))};
    std::ranges::move(lstm_samples(layout_, operands), std::back_inserter(samples_));
  }

  void decoding() {
    const int64_t length = layout_.length;
    const Array lanes = counting(length, layout_.rows), positions = counting(1, length);
    const Array qkv = floats({kBatch, 3 * width_}), y = blank({kBatch, width_});
    const Shape cache{divide_up(layout_.rows, length), layout_.heads, 2, length, layout_.head_dim};
    kernel("cache_store", {lanes, positions, qkv}, {floats(cache)});
    kernel("cached_attention", {lanes, positions, qkv, last_outputs()[0]}, {y}, {{"scale", 0.25}});
    kernel("take_rows", {x_, counting(2, layout_.rows)}, {y_});

    const Array logits = floats({kBatch, length * width_}, -4, 4);
    const Array history =
        random(blank({cache[0], 1, 1, length, 1}, kI64), [](double) { return int64_t{0}; });
    kernel("history_store", {lanes, positions, counting(1, width_)}, {history});
    kernel("penalize_repeats", {lanes, positions, logits, last_outputs()[0]}, {like(logits)},
           {{"penalty", 1.25}});
    kernel("logit_peak", {logits}, {blank({kBatch, 2}, kF64)});
    kernel("highest_peak", {last_outputs()[0]}, {like(lanes)});
    kernel("sample", {logits, lanes, positions}, {like(lanes)},
           {{"temperature", 0.75}, {"top_k", int64_t{50}}, {"top_p", 0.9}});
  }

  void losses() {
    const Attributes weight{{"weight", 0.5}};
    const Array sums = totals(2), count = totals(1);
    kernel("logit_stats", {x_, ids_}, {blank(per_token(2))});
    const Array stats = last_outputs()[0];
    kernel("logit_stats_grad", {floats(per_token(2)), x_, labels_, stats}, {y_});
    summing_kernel("cross_entropy_sum", {stats, labels_}, sums);
    kernel("cross_entropy_sum_grad", {stats, labels_, count}, {like(stats)}, weight);
    summing_kernel("mse_sum", {x_, dy_}, sums);
    kernel("mse_sum_grad", {x_, dy_, count}, {y_}, weight);
    summing_kernel("mean_sum", {x_}, sums);
    kernel("mean_sum_grad", {x_, count}, {y_}, weight);
    summing_kernel("count_labels", {labels_}, count);
    summing_kernel("count_elements", {x_}, count, {{"per_row", int64_t{3}}});
  }

  // Two runs of an activation's elements. The first is short, and a gap follows it.
  std::array<Range, 2> two_ranges() const {
    return {Range{0, width_}, Range{2 * width_, layout_.activations().elements() - 2 * width_}};
  }

  void square_sum() {
    const auto prepare = [ranges = two_ranges()](Device& device, auto from, auto to) {
      return device.make_square_sum(static_cast<const float*>(from[0].data), ranges,
                                    static_cast<double*>(to[0].data));
    };
    samples_.push_back({"square sum", layout_, {x_}, {totals(1)}, prepare});
  }

  // `states` are the first and second, as far as the rule has them.
  void optimizer(const std::string& name, Update update, std::vector<Array> states) {
    update.segments = {{two_ranges()[0], 0.5, 0}, {two_ranges()[1], 1, 0.1F}};
    const auto prepare = [update](Device& device, auto, auto to) -> std::function<void()> {
      const auto buffer = [&](size_t index) {
        return index < to.size() ? static_cast<float*>(to[index].data) : nullptr;
      };
      Update placed = update;
      placed.weights = buffer(0);
      placed.gradients = buffer(1);
      placed.first_state = buffer(2);
      placed.second_state = buffer(3);
      return [run = device.make_updater(placed)] {
        run({.step = 3, .lr = 0.1, .gradient_scale = 0.75});
      };
    };
    states.insert(states.begin(), {x_, dy_});
    samples_.push_back({name, layout_, {}, states, prepare});
  }

  void optimizers() {
    using enum Update::Rule;
    const Array mean = floats(per_token(width_)), squares = floats(per_token(width_), 0.1, 1);
    optimizer("sgd", {.rule = kSgd}, {});
    optimizer("sgd", {.rule = kSgd, .momentum = 0.9}, {mean});
    optimizer("adamw", {.rule = kAdamW, .beta1 = 0.9, .beta2 = 0.95, .eps = 1e-3}, {mean, squares});
    optimizer("adagrad", {.rule = kAdagrad, .eps = 1e-3}, {squares});
  }

  const Layout layout_;
  const int64_t width_;
  const std::unique_ptr<Device> cpu_ = make_cpu_device(1);
  uint64_t arrays_ = 0;
  std::vector<Sample> samples_;

  const Array x_ = floats(per_token(width_));
  const Array dy_ = floats(per_token(width_));
  const Array y_ = like(x_);
  const Array gain_ = floats({width_});
  const Array ids_ = indices(0);
  const Array labels_ = indices(0.1);
};

}  // namespace

std::vector<Sample> make_samples(const Layout& layout) {
  return SampleWriter(layout).write();
}

}  // namespace sortie::doctor
