// Activations, dropout, broadcast arithmetic and selection, and their gradients.
#include <utility>

#include "base/average.h"
#include "kernels/broadcast.h"
#include "runtime/cuda/kernels/axis_sums.cuh"
#include "runtime/cuda/kernels/common.cuh"
#include "runtime/cuda/kernels/runs.cuh"

namespace sortie::cuda {
namespace {

struct Relu {
  __device__ float operator()(float x) const { return x < 0 ? 0 : x; }
};

struct ReluGrad {
  __device__ float operator()(float dy, float y) const { return y <= 0 ? 0 : dy; }
};

struct Tanh {
  __device__ float operator()(float x) const { return tanhf(x); }
};

struct TanhGrad {
  __device__ float operator()(float dy, float y) const { return dy * fmaf(-y, y, 1); }
};

struct Sigmoid {
  __device__ float operator()(float x) const {
    const float small = expf(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
  }
};

struct SigmoidGrad {
  __device__ float operator()(float dy, float y) const { return dy * fmaf(-y, y, y); }
};

// gelu(x) = x (1 + tanh(u)) / 2 = x sigmoid(2u), where 2u = kLinear x + kCubic x^3.
constexpr float kLinear = 1.5957691216F;  // 2 sqrt(2 / pi)
constexpr float kCubic = 0.044715F * kLinear;

__device__ float gelu_gate(float x) {
  return Sigmoid()(x * fmaf(x * x, kCubic, kLinear));
}

struct Gelu {
  __device__ float operator()(float x) const { return x * gelu_gate(x); }
};

struct GeluGrad {
  __device__ float operator()(float dy, float x) const {
    const float gate = gelu_gate(x);
    const float slope = x * fmaf(x * x, 3 * kCubic, kLinear);
    return dy * fmaf(slope, fmaf(-gate, gate, gate), gate);
  }
};

struct Silu {
  __device__ float operator()(float x) const { return x * Sigmoid()(x); }
};

struct SiluGrad {
  __device__ float operator()(float dy, float x) const {
    const float gate = Sigmoid()(x);
    return dy * fmaf(x, fmaf(-gate, gate, gate), gate);
  }
};

struct Swiglu {
  __device__ float operator()(float gate, float up) const { return Silu()(gate) * up; }
};

struct Scale {
  float factor;

  __device__ float operator()(float x) const { return x * factor; }
};

struct Average {
  float share;

  // A small share would be lost in rounding 1 - share.
  __device__ float operator()(float average, float weight) const {
    return share < 0.5F ? average + fmaf(-share, average, share * weight)
                        : fmaf(1 - share, average, share * weight);
  }
};

struct Greater {
  template <typename T>
  __device__ uint8_t operator()(T a, T b) const {
    return a > b ? 1 : 0;
  }
};

struct Where {
  template <typename Bits>
  __device__ Bits operator()(uint8_t condition, Bits a, Bits b) const {
    return condition != 0 ? a : b;
  }
};

struct WhereGrad {
  bool branch;

  __device__ float operator()(float dy, uint8_t condition) const {
    return (condition != 0) == branch ? dy : 0;
  }
};

template <typename Function, typename... Inputs>
__global__ void map(Function function, Span<float> y, Inputs... inputs) {
  for (int64_t at = 4 * grid_thread(); at < y.size; at += 4 * grid_threads()) {
    store(each(function, load(inputs, at, y.size)...), y, at, y.size);
  }
}

template <typename Function, typename... Inputs>
void launch_map(const char* name, const KernelContext& context, Function function, Span<float> y,
                Inputs... inputs) {
  void (*kernel)(Function, Span<float>, Inputs...) = map<Function, Inputs...>;
  launch(name, kernel, blocks_for_quads(1, y.size, context), kThreads, context.stream(), function,
         y, inputs...);
}

// `Function` of the given inputs, which all have the output's shape.
template <typename Function, size_t... kInputs>
Kernel mapping(const KernelSpec& spec, KernelContext& context) {
  return [&context, name = spec.type](const Launch& call) {
    launch_map(name.c_str(), context, Function(), output(call), input(call, kInputs)...);
  };
}

__global__ void swiglu_gradients(Span<const float> dys, Span<const float> gates,
                                 Span<const float> ups, Span<float> dgate, Span<float> dup) {
  for (int64_t at = 4 * grid_thread(); at < dys.size; at += 4 * grid_threads()) {
    const Quad dy = load(dys, at, dys.size);
    const Quad gate = load(gates, at, dys.size);
    store(each(SiluGrad(), each(Times(), dy, load(ups, at, dys.size)), gate), dgate, at, dys.size);
    store(each(Swiglu(), gate, dy), dup, at, dys.size);
  }
}

Kernel swiglu_grad(const KernelSpec&, KernelContext& context) {
  return [&context](const Launch& call) {
    const auto dy = input(call, 0);
    launch("swiglu_grad", swiglu_gradients, blocks_for_quads(1, dy.size, context), kThreads,
           context.stream(), dy, input(call, 1), input(call, 2), output(call, 0), output(call, 1));
  };
}

Kernel scale(const KernelSpec& spec, KernelContext& context) {
  const Scale function{static_cast<float>(spec.attributes.number("factor"))};
  return [&context, function](const Launch& call) {
    launch_map("scale", context, function, output(call), input(call, 0));
  };
}

__global__ void move_average(Averaging averaging, Span<const StepScalars> now,
                             Span<const float> before, Span<const float> weights,
                             Span<float> after) {
  const Average function{static_cast<float>(averaging.share_of(now[0].step))};
  for (int64_t at = 4 * grid_thread(); at < after.size; at += 4 * grid_threads()) {
    store(each(function, load(before, at, after.size), load(weights, at, after.size)), after, at,
          after.size);
  }
}

Kernel average(const KernelSpec& spec, KernelContext& context) {
  const Averaging averaging{spec.attributes.integer("start"), spec.attributes.number("decay")};
  return [&context, averaging](const Launch& call) {
    launch("average", move_average, blocks_for_quads(1, output(call).size, context), kThreads,
           context.stream(), averaging, scalars_of(context), input(call, 0), input(call, 1),
           output(call));
  };
}

// An operand's quad at `column` of a run that begins at `start`.
template <typename T>
__device__ Four<T> load_run(Span<const T> operand, int64_t start, int64_t step, int64_t column,
                            int64_t length) {
  if (step == 1) return load(operand, start + column, start + length);
  const T repeated = operand[start];
  return {{repeated, repeated, repeated, repeated}};
}

template <typename Function, typename Walk, typename Result, size_t... kInputs, typename... Inputs>
__device__ void map_runs(Function function, const Walk& walk, Span<Result> y,
                         std::index_sequence<kInputs...>, Inputs... inputs) {
  const int64_t length = walk.run_length();
  for_quads(y.size / length, length, [&](int64_t run, int64_t column) {
    const auto starts = walk.starts_of(run);
    store(each(function, load_run(inputs, starts[kInputs], walk.step(kInputs), column, length)...),
          y, run * length + column, (run + 1) * length);
  });
}

template <typename Function, typename Walk, typename Result, typename... Inputs>
__global__ void map_broadcast(Function function, Walk walk, Span<Result> y, Inputs... inputs) {
  map_runs(function, walk, y, std::index_sequence_for<Inputs...>(), inputs...);
}

template <typename Result, typename... Operands, typename Function, size_t... kInputs>
void launch_broadcast(const char* name, const KernelContext& context, Function function,
                      const Launch& call, std::index_sequence<kInputs...>) {
  using Walk = Broadcast<sizeof...(kInputs)>;
  const Span<Result> y = output<Result>(call);
  if (y.size == 0) return;
  const Walk walk(call.outputs[0].shape, {&call.inputs[kInputs].shape...});
  void (*kernel)(Function, Walk, Span<Result>, Span<const Operands>...) =
      map_broadcast<Function, Walk, Result, Span<const Operands>...>;
  launch(name, kernel, blocks_for_quads(y.size / walk.run_length(), walk.run_length(), context),
         kThreads, context.stream(), function, walk, y, input<Operands>(call, kInputs)...);
}

// Sets each element of the output to `function` of the inputs' elements that broadcast to it.
template <typename Result, typename... Operands, typename Function>
Kernel broadcasting(const KernelSpec& spec, KernelContext& context, Function function) {
  return [&context, name = spec.type, function](const Launch& call) {
    launch_broadcast<Result, Operands...>(name.c_str(), context, function, call,
                                          std::index_sequence_for<Operands...>());
  };
}

// Integers are unsigned, so that an overflow wraps.
template <typename Function>
Kernel arithmetic(const KernelSpec& spec, KernelContext& context) {
  return spec.inputs[0].dtype == DType::kI64
             ? broadcasting<uint64_t, uint64_t, uint64_t>(spec, context, Function())
             : broadcasting<float, float, float>(spec, context, Function());
}

Kernel greater(const KernelSpec& spec, KernelContext& context) {
  return spec.inputs[0].dtype == DType::kI64
             ? broadcasting<uint8_t, int64_t, int64_t>(spec, context, Greater())
             : broadcasting<uint8_t, float, float>(spec, context, Greater());
}

template <typename Bits>
Kernel where_of(const KernelSpec& spec, KernelContext& context) {
  return broadcasting<Bits, uint8_t, Bits, Bits>(spec, context, Where());
}

Kernel where(const KernelSpec& spec, KernelContext& context) {
  switch (size_of(spec.outputs[0].dtype)) {
    case 1:
      return where_of<uint8_t>(spec, context);
    case 2:
      return where_of<uint16_t>(spec, context);
    case 4:
      return where_of<uint32_t>(spec, context);
    default:
      return where_of<uint64_t>(spec, context);
  }
}

Kernel where_grad(const KernelSpec& spec, KernelContext& context) {
  return broadcasting<float, float, uint8_t>(spec, context,
                                             WhereGrad{spec.attributes.flag("branch")});
}

Kernel sum_to(const KernelSpec& spec, KernelContext& context) {
  context.reserve_scratch(SumPlan::kScratchBytes);
  return [&context, accumulate = spec.accumulate](const Launch& call) {
    launch_axis_sums("sum_to", context, Elements(), call.inputs[0].shape, call.outputs[0].shape,
                     accumulate, output(call), input(call, 0));
  };
}

// `runs` are those of one row.
__global__ void drop(Dropout dropout, Span<const StepScalars> now, bool by_row, Runs runs,
                     Span<const float> x, Span<float> y) {
  const int64_t step = now[0].step;
  const int64_t first_row = by_row ? now[0].first_row : 0;
  for_quads(y.size / runs.length, runs.length, [&](int64_t run, int64_t column) {
    const uint64_t stream = dropout.stream(step, first_row + run / runs.count);
    const int64_t place = runs.start_of(run % runs.count) + column;
    const int64_t at = run * runs.length + column;
    const int64_t end = (run + 1) * runs.length;
    Quad quad = load(x, at, end);
    for (int i = 0; i < 4; ++i) quad[i] *= dropout.factor(stream, place + i);
    store(quad, y, at, end);
  });
}

Kernel dropout(const KernelSpec& spec, KernelContext& context) {
  return [&context, rule = Dropout(spec.attributes),
          shard = spec.inputs[0].shard](const Launch& call) {
    const Span<float> y = output(call);
    if (y.size == 0) return;
    // A tensor without rows is the same in every micro-batch, and so is what is dropped from it.
    const bool by_row = has_rows(shard.whole());
    const Runs runs = runs_of(shard, call.inputs[0].shape.elements(by_row ? 1 : 0));
    launch("dropout", drop, blocks_for_quads(y.size / runs.length, runs.length, context), kThreads,
           context.stream(), rule, scalars_of(context), by_row, runs, input(call, 0), y);
  };
}

}  // namespace

KernelTable elementwise_kernels() {
  static constexpr KernelType kKernels[] = {
      {"add", arithmetic<Plus>},
      {"mul", arithmetic<Times>},
      {"greater", greater},
      {"where", where},
      {"where_grad", where_grad},
      {"sum_to", sum_to},
      {"scale", scale},
      {"average", average},
      {"dropout", dropout},
      {"relu", mapping<Relu, 0>},
      {"relu_grad", mapping<ReluGrad, 0, 1>},
      {"tanh", mapping<Tanh, 0>},
      {"tanh_grad", mapping<TanhGrad, 0, 1>},
      {"sigmoid", mapping<Sigmoid, 0>},
      {"sigmoid_grad", mapping<SigmoidGrad, 0, 1>},
      {"gelu", mapping<Gelu, 0>},
      {"gelu_grad", mapping<GeluGrad, 0, 1>},
      {"silu", mapping<Silu, 0>},
      {"silu_grad", mapping<SiluGrad, 0, 1>},
      {"swiglu", mapping<Swiglu, 0, 1>},
      {"swiglu_grad", swiglu_grad},
  };
  return kKernels;
}

}  // namespace sortie::cuda
