// An LSTM, with a product and a launch for each step. The host does not see the lengths, so every
// row takes part in every step, and holds zeros once it has ended. The working memory is ordered
// [step, row]; a "token" is one such pair.
#include "base/lstm.h"
#include "runtime/cuda/kernels/axis_sums.cuh"
#include "runtime/cuda/kernels/lengths.cuh"
#include "runtime/cuda/products.h"

namespace sortie::cuda {
namespace {

using Floats = Span<float>;
using ConstFloats = Span<const float>;
using Lengths = Span<const int64_t>;
using lstm::kGates;

struct Layer {
  // `sequence` is any tensor [rows, T, ...].
  Layer(const Tensor& sequence, int64_t hidden_units, bool reversed)
      : rows(sequence.shape[0]),
        steps(sequence.shape[1]),
        hidden(hidden_units),
        reverse(reversed) {}

  constexpr int64_t tokens() const { return rows * steps; }
  constexpr int64_t width() const { return kGates * hidden; }
  // The position of a row that a step takes, and the other way round.
  constexpr int64_t mirrored(int64_t step, int64_t length) const {
    return reverse ? length - 1 - step : step;
  }

  int64_t rows;
  int64_t steps;
  int64_t hidden;
  bool reverse;
};

template <typename Float>
struct Saved {
  Saved(Span<Float> memory, const Layer& layer)
      : gates{memory.data, layer.tokens() * layer.width()},
        cells{gates.data + gates.size, layer.tokens() * layer.hidden},
        previous{cells.data + cells.size, cells.size},
        x{previous.data + previous.size, memory.size - gates.size - 2 * cells.size} {}

  Span<Float> gates;  // after their activations
  Span<Float> cells;
  Span<Float> previous;  // the h of the step before; the first step has none
  Span<Float> x;
};

__device__ float sigmoid(float x) {
  return 1 / (1 + expf(-x));
}

__device__ float or_zero(ConstFloats optional, int64_t at) {
  return optional.size > 0 ? optional[at] : 0.0F;
}

__global__ void order_by_step(Layer layer, int64_t features, int check, Lengths lengths,
                              ConstFloats x, Floats ordered, Faults faults) {
  for (int64_t i = grid_thread(); i < ordered.size; i += grid_threads()) {
    const int64_t step = i / features / layer.rows;
    const int64_t row = i / features % layer.rows;
    const int64_t length = checked_length(lengths, row, layer.steps, check, faults);
    const int64_t place = row * layer.steps + layer.mirrored(step, length);
    ordered[i] = step < length ? x[place * features + i % features] : 0.0F;
  }
}

__global__ void order_by_row(Layer layer, int64_t features, Lengths lengths, ConstFloats ordered,
                             Floats x) {
  for (int64_t i = grid_thread(); i < x.size; i += grid_threads()) {
    const int64_t row = i / features / layer.steps;
    const int64_t position = i / features % layer.steps;
    const int64_t length = length_of(lengths, row, layer.steps);
    const int64_t token = layer.mirrored(position, length) * layer.rows + row;
    x[i] = position < length ? ordered[token * features + i % features] : 0.0F;
  }
}

// A thread takes one unit of one row. y, h and c start as zeros.
__global__ void advance(Layer layer, int64_t step, Lengths lengths, ConstFloats b_ih,
                        ConstFloats b_hh, Floats gates, Floats cells, Floats previous, Floats y,
                        Floats h, Floats c) {
  const int64_t hidden = layer.hidden;
  for (int64_t i = grid_thread(); i < h.size; i += grid_threads()) {
    const int64_t row = i / hidden;
    const int64_t unit = i % hidden;
    const int64_t length = length_of(lengths, row, layer.steps);
    const int64_t at = step * h.size + i;
    float out = 0;
    if (step < length) {
      float open[kGates];
      SORTIE_UNROLL
      for (int gate = 0; gate < kGates; ++gate) {
        const int64_t column = gate * hidden + unit;
        float& stored = gates[(step * layer.rows + row) * layer.width() + column];
        const float sum = stored + (or_zero(b_ih, column) + or_zero(b_hh, column));
        stored = open[gate] = gate == 2 ? tanhf(sum) : sigmoid(sum);
      }
      const float state = fmaf(open[1], step == 0 ? 0.0F : cells[at - h.size], open[0] * open[2]);
      out = open[3] * tanhf(state);
      cells[at] = state;
      y[(row * layer.steps + layer.mirrored(step, length)) * hidden + unit] = out;
      if (step + 1 == length) {
        h[i] = out;
        c[i] = state;
      }
    }
    if (step + 1 < layer.steps) previous[at + h.size] = step + 1 < length ? out : 0.0F;
  }
}

// `running_h` and `running_c` bring the gradients from the step after. At a row's end, `dh` and
// `dc` do.
__global__ void retreat(Layer layer, int64_t step, Lengths lengths, ConstFloats gates,
                        ConstFloats cells, ConstFloats dy, ConstFloats dh, ConstFloats dc,
                        ConstFloats running_h, Floats running_c, Floats dgates) {
  const int64_t hidden = layer.hidden;
  for (int64_t i = grid_thread(); i < running_c.size; i += grid_threads()) {
    const int64_t row = i / hidden;
    const int64_t unit = i % hidden;
    const int64_t length = length_of(lengths, row, layer.steps);
    const int64_t first = (step * layer.rows + row) * layer.width() + unit;
    if (step >= length) {
      for (int gate = 0; gate < kGates; ++gate) dgates[first + gate * hidden] = 0;
      continue;
    }
    const float input = gates[first];
    const float forget = gates[first + hidden];
    const float cell = gates[first + 2 * hidden];
    const float output = gates[first + 3 * hidden];
    const int64_t at = step * running_c.size + i;
    const float squashed = tanhf(cells[at]);
    const float before = step == 0 ? 0.0F : cells[at - running_c.size];
    const bool last = step + 1 == length;
    const float of_h =
        (last ? or_zero(dh, i) : running_h[i]) +
        or_zero(dy, (row * layer.steps + layer.mirrored(step, length)) * hidden + unit);
    const float of_c =
        (last ? or_zero(dc, i) : running_c[i]) + of_h * output * (1 - squashed * squashed);
    dgates[first] = of_c * cell * input * (1 - input);
    dgates[first + hidden] = of_c * before * forget * (1 - forget);
    dgates[first + 2 * hidden] = of_c * input * (1 - cell * cell);
    dgates[first + 3 * hidden] = of_h * squashed * output * (1 - output);
    running_c[i] = of_c * forget;
  }
}

// Empty if the launch has no such input.
ConstFloats optional_input(const Launch& call, size_t index) {
  return index > 0 && index < call.inputs.size() ? input(call, index) : ConstFloats{};
}

Kernel lstm_forward(const KernelSpec& spec, KernelContext& context) {
  return [&context, &products = context.products(), reverse = spec.attributes.flag("reverse"),
          check = add_length_check(spec.inputs[0].shard.local()[1], context)](const Launch& call) {
    const Layer layer(call.inputs[0], call.inputs[3].shape[1], reverse);
    const int64_t features = call.inputs[2].shape[1];
    const Lengths lengths = input<int64_t>(call, 1);
    const Saved saved(output(call, 3), layer);
    for (const size_t index : {0, 1, 2}) set_to_zero(output(call, index), context);
    if (saved.gates.size == 0) return;

    launch("lstm", order_by_step, blocks_for(saved.x.size, kThreads, context), kThreads,
           context.stream(), layer, features, check, lengths, input(call, 0), saved.x,
           Faults(context));
    products.multiply({layer.tokens(), layer.width(), features, Matrix(saved.x.data, features),
                       Matrix(input(call, 2).data, features).transposed(), saved.gates.data,
                       layer.width()});
    for (int64_t step = 0; step < layer.steps; ++step) {
      const int64_t first = step * layer.rows;
      if (step > 0) {
        products.multiply({.rows = layer.rows,
                           .columns = layer.width(),
                           .depth = layer.hidden,
                           .a = Matrix(saved.previous.data + first * layer.hidden, layer.hidden),
                           .b = Matrix(input(call, 3).data, layer.hidden).transposed(),
                           .c = saved.gates.data + first * layer.width(),
                           .c_stride = layer.width(),
                           .accumulate = true});
      }
      launch("lstm", advance, blocks_for(layer.rows * layer.hidden, kThreads, context), kThreads,
             context.stream(), layer, step, lengths, optional_input(call, 4),
             optional_input(call, 5), saved.gates, saved.cells, saved.previous, output(call, 0),
             output(call, 1), output(call, 2));
    }
  };
}

Kernel lstm_grad_gates(const KernelSpec& spec, KernelContext& context) {
  context.reserve_scratch(SumPlan::kScratchBytes);
  return [&context, &products = context.products(), reverse = spec.attributes.flag("reverse"),
          given = given_lstm_gradients(spec.attributes)](const Launch& call) {
    const Layer layer(call.inputs[1], call.inputs[2].shape[1], reverse);
    const Saved saved(input(call, 1), layer);
    if (saved.gates.size == 0) return set_to_zero(output(call, 1), context);
    const Floats dgates{output(call).data, saved.gates.size};
    const Floats running_h{dgates.data + dgates.size, layer.rows * layer.hidden};
    const Floats running_c{running_h.data + running_h.size, running_h.size};
    for (int64_t step = layer.steps; step-- > 0;) {
      launch("lstm_grad_gates", retreat, blocks_for(running_c.size, kThreads, context), kThreads,
             context.stream(), layer, step, input<int64_t>(call, 0), saved.gates, saved.cells,
             optional_input(call, given[0]), optional_input(call, given[1]),
             optional_input(call, given[2]), running_h, running_c, dgates);
      if (step == 0) break;
      products.multiply({layer.rows, layer.hidden, layer.width(),
                         Matrix(dgates.data + step * layer.rows * layer.width(), layer.width()),
                         Matrix(input(call, 2).data, layer.hidden), running_h.data, layer.hidden});
    }
    launch_axis_sums("lstm_grad_gates", context, Elements(), {layer.tokens(), layer.width()},
                     {layer.width()}, false, output(call, 1), ConstFloats(dgates));
  };
}

Kernel lstm_grad_input(const KernelSpec& spec, KernelContext& context) {
  context.reserve_scratch(with_rows(spec.outputs[0].shard.local(), spec.max_rows).elements() *
                          sizeof(float));
  return [&context, &products = context.products(),
          reverse = spec.attributes.flag("reverse")](const Launch& call) {
    const Layer layer(call.inputs[1], call.inputs[2].shape[0] / kGates, reverse);
    const int64_t features = call.inputs[2].shape[1];
    const Floats dx = output(call);
    if (dx.size == 0) return;
    const Floats ordered = scratch(context, dx.size);
    products.multiply({layer.tokens(), features, layer.width(),
                       Matrix(input(call, 1).data, layer.width()),
                       Matrix(input(call, 2).data, features), ordered.data, features});
    launch("lstm_grad_input", order_by_row, blocks_for(dx.size, kThreads, context), kThreads,
           context.stream(), layer, features, input<int64_t>(call, 0), ordered, dx);
  };
}

Kernel lstm_grad_weight(const KernelSpec& spec, KernelContext& context) {
  return [&context, &products = context.products(), recurrent = spec.attributes.flag("recurrent"),
          accumulate = spec.accumulate](const Launch& call) {
    const Layer layer(call.inputs[1], call.outputs[0].shape[0] / kGates, false);
    const int64_t columns = call.outputs[0].shape[1];
    const int64_t first = recurrent ? layer.rows : 0;
    if (layer.tokens() <= first) {
      if (!accumulate) set_to_zero(output(call), context);
      return;
    }
    const Saved saved(input(call, 2), layer);
    products.multiply(
        {.rows = layer.width(),
         .columns = columns,
         .depth = layer.tokens() - first,
         .a = Matrix(input(call, 1).data + first * layer.width(), layer.width()).transposed(),
         .b = Matrix((recurrent ? saved.previous : saved.x).data + first * columns, columns),
         .c = output(call).data,
         .c_stride = columns,
         .accumulate = accumulate});
  };
}

}  // namespace

KernelTable lstm_kernels() {
  static constexpr KernelType kKernels[] = {
      {"lstm", lstm_forward},
      {"lstm_grad_gates", lstm_grad_gates},
      {"lstm_grad_input", lstm_grad_input},
      {"lstm_grad_weight", lstm_grad_weight},
  };
  return kKernels;
}

}  // namespace sortie::cuda
