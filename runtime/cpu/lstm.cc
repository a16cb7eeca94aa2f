// An LSTM over packed rows, so that padding costs no arithmetic. All that does not depend on the
// step before is one product over all tokens.
#include "base/lstm.h"

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "runtime/cpu/kernels.h"
#include "runtime/cpu/multiplier.h"
#include "runtime/cpu/packing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/lstm.cc"
#include "runtime/cpu/targets.h"

#include "runtime/cpu/activations-inl.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

using lstm::kGates;

// The parts of the saved memory, each with a row for each token.
struct Saved {
  Saved(const Tensor& memory, int64_t tokens, int64_t hidden)
      : gates(static_cast<float*>(memory.data)),
        cells(gates + tokens * kGates * hidden),
        previous(cells + tokens * hidden),
        x(previous + tokens * hidden) {}

  float* gates;  // after their activations
  float* cells;
  float* previous;  // the h of the step before; the first step has none
  float* x;
};

// The recurrent weight, in the panels that `multiply` would otherwise copy anew in every step.
class Panels {
 public:
  Panels(int64_t depth, int64_t columns, Workers& workers)
      : depth_(depth), columns_(columns), lines_(divide_up(depth * round_up(columns, width_), 16)) {
    workers.reserve_scratch(kProductScratch);
  }

  // Of multiplying one row, for Workers::split.
  int64_t row_cost() const { return depth_ * columns_ / 16 + 1; }

  void load(const Matrix& weight) {
    for (int64_t first = 0; first < columns_; first += width_) {
      copy_matrix(weight.from(0, first), depth_, width_from(first), panel(first), width_);
    }
  }

  void multiply_rows(const float* a, int64_t rows, float* c, bool add, float* scratch) {
    // So many rows of a stay in the second-level cache while all panels pass them.
    constexpr int64_t kRows = 96;
    for (int64_t row = 0; row < rows; row += kRows) {
      for (int64_t first = 0; first < columns_; first += width_) {
        const Product product{std::min(kRows, rows - row),
                              width_from(first),
                              depth_,
                              {a + row * depth_, depth_},
                              {panel(first), width_},
                              c + row * columns_ + first,
                              columns_};
        multiply(product.adding_to_c(add), scratch);
      }
    }
  }

 private:
  struct alignas(64) CacheLine {
    std::array<float, 16> floats;
  };

  int64_t width_from(int64_t first) const { return std::min(width_, columns_ - first); }
  float* panel(int64_t first) { return reinterpret_cast<float*>(lines_.data()) + first * depth_; }

  int64_t width_ = panel_width();
  int64_t depth_;
  int64_t columns_;
  std::vector<CacheLine> lines_;
};

// One row's gates, or their gradients.
struct Gates {
  Gates(float* all, int64_t hidden)
      : input(all), forget(all + hidden), cell(all + 2 * hidden), output(all + 3 * hidden) {}

  float* input;
  float* forget;
  float* cell;
  float* output;
};

// Activates `gates` in place. `old_c` is null in the first step.
void step_row(Gates gates, const float* old_c, int64_t hidden, float* c, float* h) {
  for_vectors({0, hidden}, [&](auto place) HWY_ATTR {
    const Floats input = sigmoid(place.read(gates.input));
    const Floats forget = sigmoid(place.read(gates.forget));
    const Floats cell = tanh(place.read(gates.cell));
    const Floats output = sigmoid(place.read(gates.output));
    const Floats state =
        hn::MulAdd(forget, old_c == nullptr ? all(0) : place.read(old_c), input * cell);
    place.write(input, gates.input);
    place.write(forget, gates.forget);
    place.write(cell, gates.cell);
    place.write(output, gates.output);
    place.write(state, c);
    place.write(output * tanh(state), h);
  });
}

// A gradient that fades over many steps would turn subnormal, and slow every product down.
HWY_INLINE Floats unless_faded(Floats gradient) {
  return hn::IfThenZeroElse(hn::Abs(gradient) < all(0x1p-100F), gradient);
}

// `dy` may be null. `dc` comes in as the gradient of `c`, and leaves as that of `old_c`.
void step_row_back(Gates gates, const float* old_c, const float* c, const float* dy,
                   const float* dh, float* dc, int64_t hidden, Gates dgates) {
  for_vectors({0, hidden}, [&](auto place) HWY_ATTR {
    const Floats input = place.read(gates.input);
    const Floats forget = place.read(gates.forget);
    const Floats cell = place.read(gates.cell);
    const Floats output = place.read(gates.output);
    const Floats squashed = tanh(place.read(c));
    const Floats of_h = unless_faded(place.read(dh) + (dy == nullptr ? all(0) : place.read(dy)));
    const Floats of_c = unless_faded(place.read(dc) + tanh_grad(of_h * output, squashed));
    const Floats before = old_c == nullptr ? all(0) : place.read(old_c);
    place.write(sigmoid_grad(of_c * cell, input), dgates.input);
    place.write(sigmoid_grad(of_c * before, forget), dgates.forget);
    place.write(tanh_grad(of_c * input, cell), dgates.cell);
    place.write(sigmoid_grad(of_h * squashed, output), dgates.output);
    place.write(of_c * forget, dc);
  });
}

void add_columns(const float* x, int64_t rows, int64_t width, Range columns, float* sums) {
  add_rows(rows, columns, sums,
           [&](int64_t row, auto place) HWY_ATTR { return place.read(x + row * width); });
}

class Forward {
 public:
  Forward(const KernelSpec& spec, Workers& workers)
      : workers_(&workers),
        features_(spec.inputs[2].shard.local()[1]),
        hidden_(spec.inputs[3].shard.local()[1]),
        packing_(spec, spec.inputs[0]),
        multiply_(spec.inputs[2], Multiplier::kLargestOwnWeight, workers),
        recurrent_(hidden_, kGates * hidden_, workers),
        bias_(kGates * hidden_) {}

  void operator()(const Launch& launch) {
    packing_.arrange(launch.inputs[1], launch.inputs[0].shape[1]);
    packing_.clear_padding(output(launch), hidden_);
    for (const Tensor& last : launch.outputs.subspan(1, 2)) {
      std::ranges::fill(last.values<float>(), 0.0F);
    }
    if (packing_.tokens() == 0 || hidden_ == 0) return;
    const Saved saved(launch.outputs[3], packing_.tokens(), hidden_);
    project(launch, saved);
    recurrent_.load(Matrix{input(launch, 3), hidden_}.transposed());
    for (int64_t step = 0; step < packing_.steps(); ++step) {
      workers_->split(packing_.tokens_of(step).size, recurrent_.row_cost(),
                      [&](Part lanes) { advance(launch, saved, step, lanes); });
    }
  }

 private:
  // Starts every token's gates as x w_ih' + b_ih + b_hh.
  void project(const Launch& launch, const Saved& saved) {
    workers_->split(packing_.tokens(), features_, [&](Part tokens) {
      for (int64_t token = tokens.begin; token < tokens.end(); ++token) {
        std::copy_n(input(launch, 0) + packing_.place_of(token) * features_, features_,
                    saved.x + token * features_);
      }
    });
    std::ranges::fill(bias_, 0.0F);
    for (const Tensor& bias : launch.inputs.subspan(4)) {
      std::ranges::transform(bias_, bias.values<float>(), bias_.begin(), std::plus());
    }
    const int64_t width = kGates * hidden_;
    multiply_({packing_.tokens(), width, features_, Matrix{saved.x, features_},
               Matrix{input(launch, 2), features_}.transposed(), saved.gates, width,
               Matrix{bias_.data(), 0}});
  }

  void advance(const Launch& launch, const Saved& saved, int64_t step, Part lanes) {
    const int64_t width = kGates * hidden_;
    const int64_t first = packing_.tokens_of(step).begin;
    const Range next = packing_.tokens_of(step + 1);
    if (step > 0) {
      recurrent_.multiply_rows(saved.previous + (first + lanes.begin) * hidden_, lanes.size,
                               saved.gates + (first + lanes.begin) * width, true, lanes.scratch);
    }
    for (int64_t lane = lanes.begin; lane < lanes.end(); ++lane) {
      const int64_t token = first + lane;
      const float* old_c =
          step == 0 ? nullptr : saved.cells + (packing_.tokens_of(step - 1).begin + lane) * hidden_;
      float* c = saved.cells + token * hidden_;
      float* h = output(launch) + packing_.place_of(token) * hidden_;
      step_row({saved.gates + token * width, hidden_}, old_c, hidden_, c, h);
      if (lane < next.size) {
        std::copy_n(h, hidden_, saved.previous + (next.begin + lane) * hidden_);
      } else {
        std::copy_n(h, hidden_, output(launch, 1) + packing_.row_of(lane) * hidden_);
        std::copy_n(c, hidden_, output(launch, 2) + packing_.row_of(lane) * hidden_);
      }
    }
  }

  Workers* workers_;
  int64_t features_;
  int64_t hidden_;
  Packing packing_;
  Multiplier multiply_;
  Panels recurrent_;
  std::vector<float> bias_;
};

// Back through the steps. Its first output has a row of gates for each token, then the running
// gradients of h and of c, with a row for each lane.
class GateGradients {
 public:
  GateGradients(const KernelSpec& spec, Workers& workers)
      : workers_(&workers),
        hidden_(spec.inputs[2].shard.local()[1]),
        given_(given_lstm_gradients(spec.attributes)),
        packing_(spec, spec.inputs[1]),
        recurrent_(kGates * hidden_, hidden_, workers) {}

  void operator()(const Launch& launch) {
    const int64_t width = kGates * hidden_;
    packing_.arrange(launch.inputs[0], launch.inputs[1].shape[1]);
    std::fill_n(output(launch, 1), width, 0.0F);
    if (packing_.tokens() == 0 || hidden_ == 0) return;
    const Saved saved(launch.inputs[1], packing_.tokens(), hidden_);
    const int64_t lanes = packing_.tokens_of(0).size;
    dh_ = output(launch) + packing_.tokens() * width;
    dc_ = dh_ + lanes * hidden_;
    start_lanes(launch, given_[1], lanes, dh_);
    start_lanes(launch, given_[2], lanes, dc_);
    recurrent_.load({input(launch, 2), hidden_});
    for (int64_t step = packing_.steps(); step-- > 0;) {
      const Range tokens = packing_.tokens_of(step);
      workers_->split(tokens.size, recurrent_.row_cost(),
                      [&](Part part) { retreat(launch, saved, step, part); });
      workers_->split(width, tokens.size, [&](Part columns) {
        add_columns(output(launch) + tokens.begin * width, tokens.size, width, columns,
                    output(launch, 1));
      });
    }
  }

 private:
  // A lane stays like this until the steps come down to its row's last.
  void start_lanes(const Launch& launch, size_t given, int64_t lanes, float* running) const {
    if (given == 0) return static_cast<void>(std::fill_n(running, lanes * hidden_, 0.0F));
    for (int64_t lane = 0; lane < lanes; ++lane) {
      std::copy_n(input(launch, given) + packing_.row_of(lane) * hidden_, hidden_,
                  running + lane * hidden_);
    }
  }

  void retreat(const Launch& launch, const Saved& saved, int64_t step, Part lanes) {
    const int64_t width = kGates * hidden_;
    const int64_t first = packing_.tokens_of(step).begin;
    for (int64_t lane = lanes.begin; lane < lanes.end(); ++lane) {
      const int64_t token = first + lane;
      const float* old_c =
          step == 0 ? nullptr : saved.cells + (packing_.tokens_of(step - 1).begin + lane) * hidden_;
      const float* dy =
          given_[0] == 0 ? nullptr : input(launch, given_[0]) + packing_.place_of(token) * hidden_;
      step_row_back({saved.gates + token * width, hidden_}, old_c, saved.cells + token * hidden_,
                    dy, dh_ + lane * hidden_, dc_ + lane * hidden_, hidden_,
                    {output(launch) + token * width, hidden_});
    }
    if (step == 0) return;
    recurrent_.multiply_rows(output(launch) + (first + lanes.begin) * width, lanes.size,
                             dh_ + lanes.begin * hidden_, false, lanes.scratch);
  }

  Workers* workers_;
  int64_t hidden_;
  std::array<size_t, 3> given_;
  Packing packing_;
  Panels recurrent_;
  float* dh_ = nullptr;
  float* dc_ = nullptr;
};

template <typename Run>
Kernel make(const KernelSpec& spec, Workers& workers) {
  return Run(spec, workers);
}

// A block of tokens at a time goes through scratch, on its way to their places.
Kernel lstm_grad_input(const KernelSpec& spec, Workers& workers) {
  constexpr int64_t kBlock = 256;
  const int64_t width = spec.inputs[2].shard.local()[0];
  const int64_t features = spec.inputs[2].shard.local()[1];
  workers.reserve_scratch(kProductScratch + kBlock * features);
  return [&workers, width, features,
          packing = Packing(spec, spec.inputs[1])](const Launch& launch) mutable {
    packing.arrange(launch.inputs[0], launch.inputs[1].shape[1]);
    packing.clear_padding(output(launch), features);
    workers.split(packing.tokens(), width * features / 16 + 1, [&](Part tokens) {
      float* block = tokens.scratch + kProductScratch;
      for (int64_t first = tokens.begin; first < tokens.end(); first += kBlock) {
        const int64_t count = std::min(tokens.end() - first, int64_t{kBlock});
        multiply({count, features, width, Matrix{input(launch, 1) + first * width, width},
                  Matrix{input(launch, 2), features}, block, features},
                 tokens.scratch);
        for (int64_t i = 0; i < count; ++i) {
          std::copy_n(block + i * features, features,
                      output(launch) + packing.place_of(first + i) * features);
        }
      }
    });
  };
}

Kernel lstm_grad_weight(const KernelSpec& spec, Workers& workers) {
  return [recurrent = spec.attributes.flag("recurrent"), accumulate = spec.accumulate,
          packing = Packing(spec, spec.inputs[1]),
          multiply = Multiplier(spec.outputs[0], Multiplier::kLargestOwnGradient, workers)](
             const Launch& launch) mutable {
    packing.arrange(launch.inputs[0], launch.inputs[1].shape[1]);
    const int64_t width = launch.outputs[0].shape[0];
    const int64_t columns = launch.outputs[0].shape[1];
    const Saved saved(launch.inputs[2], packing.tokens(), width / kGates);
    const int64_t first = recurrent ? packing.tokens_of(0).size : 0;
    const Product product{width,
                          columns,
                          packing.tokens() - first,
                          Matrix{input(launch, 1) + first * width, width}.transposed(),
                          Matrix{(recurrent ? saved.previous : saved.x) + first * columns, columns},
                          output(launch),
                          columns};
    multiply(product.adding_to_c(accumulate));
  };
}

KernelTable kernels() {
  static constexpr KernelType kKernels[] = {
      {"lstm", make<Forward>},
      {"lstm_grad_gates", make<GateGradients>},
      {"lstm_grad_input", lstm_grad_input},
      {"lstm_grad_weight", lstm_grad_weight},
  };
  return kKernels;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(kernels);

KernelTable lstm_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace sortie::cpu
#endif
