#include "base/lstm.h"

#include <cmath>

#include "tests/kernels/harness.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

enum { kX, kLengths, kInputWeight, kRecurrentWeight, kInputBias, kRecurrentBias };

Array lengths_of(const std::vector<double>& lengths) {
  return {{std::ssize(lengths)}, lengths, DType::kI64};
}

// y, h and c, by torch.nn.LSTM's formulas, a row at a time.
std::vector<Array> reference(const std::vector<Array>& in, bool reverse) {
  const int64_t rows = in[kX].shape[0], positions = in[kX].shape[1], features = in[kX].shape[2];
  const int64_t hidden = in[kRecurrentWeight].shape[1];
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  Array y = zeros({rows, positions, hidden}), h = zeros({rows, hidden}), c = h;
  for (int64_t row = 0; row < rows; ++row) {
    const auto length = static_cast<int64_t>(in[kLengths][row]);
    for (int64_t step = 0; step < length; ++step) {
      const int64_t place = row * positions + (reverse ? length - 1 - step : step);
      std::vector<double> gates(4 * hidden);
      for (int64_t g = 0; g < 4 * hidden; ++g) {
        for (size_t bias = kInputBias; bias < in.size(); ++bias) gates[g] += in[bias][g];
        for (int64_t i = 0; i < features; ++i) {
          gates[g] += in[kInputWeight][g * features + i] * in[kX][place * features + i];
        }
        for (int64_t i = 0; i < hidden; ++i) {
          gates[g] += in[kRecurrentWeight][g * hidden + i] * h[row * hidden + i];
        }
      }
      for (int64_t i = 0; i < hidden; ++i) {
        double& state = c[row * hidden + i];
        state = sigmoid(gates[hidden + i]) * state +
                sigmoid(gates[i]) * std::tanh(gates[2 * hidden + i]);
        y[place * hidden + i] = h[row * hidden + i] =
            sigmoid(gates[3 * hidden + i]) * std::tanh(state);
      }
    }
  }
  return {y, h, c};
}

struct Layer {
  std::vector<double> lengths;
  int64_t positions;
  int64_t features;
  int64_t hidden;
  bool reverse = false;
  int biases = 2;
};

Call forward_call(const std::vector<Array>& in, bool reverse) {
  const Shape& x = in[kX].shape;
  const int64_t hidden = in[kRecurrentWeight].shape[1];
  const Array state{{x[0], hidden}};
  const Array saved{{x[0], x[1], lstm::saved_bytes(x[2], hidden)}, {}, DType::kU8};
  return {"lstm", in, {{{x[0], x[1], hidden}}, state, state, saved}, {{"reverse", reverse}}};
}

// `random` gives an array of a shape. The padding of x is NaN.
template <typename Random>
std::vector<Array> inputs_for(const Layer& layer, const Random& random) {
  const int64_t width = 4 * layer.hidden;
  std::vector in{random({std::ssize(layer.lengths), layer.positions, layer.features}),
                 lengths_of(layer.lengths), random({width, layer.features}),
                 random({width, layer.hidden})};
  for (int bias = 0; bias < layer.biases; ++bias) in.push_back(random({width}));
  for (int64_t i = 0; i < in[kX].size(); ++i) {
    const int64_t place = i / layer.features;
    const auto length = static_cast<int64_t>(layer.lengths[place / layer.positions]);
    if (place % layer.positions >= length) in[kX][i] = kNaN;
  }
  return in;
}

TEST_P(Kernels, LstmAndItsGradientsMatchTheFormulasOnRaggedRows) {
  std::vector<double> many(203);  // enough for several threads, and for blocks of rows and tokens
  for (size_t row = 0; row < many.size(); ++row) many[row] = static_cast<double>(row * 7 % 5);
  for (const Layer& layer : {Layer{{5, 9, 3}, 9, 3, 5}, Layer{{2, 0, 4, 4, 1}, 6, 7, 19, true, 0},
                             Layer{many, 4, 20, 40}, Layer{{1, 1}, 1, 2, 2}, Layer{{0, 0}, 2, 2, 3},
                             Layer{{}, 2, 2, 3}}) {
    SCOPED_TRACE(std::to_string(layer.lengths.size()) + " rows");
    const auto in = inputs_for(layer, [&](const Shape& shape) { return random(shape, 0.3); });
    const std::vector<Array> out = run_all(forward_call(in, layer.reverse));
    const std::vector<Array> wanted = reference(in, layer.reverse);
    for (const int i : {0, 1, 2}) EXPECT_TRUE(close(out[i], wanted[i])) << "output " << i;

    const std::vector given{random(out[0].shape), random(out[1].shape), random(out[2].shape)};
    const Array room{
        {in[kX].shape[0], layer.positions, lstm::gradient_bytes(layer.hidden)}, {}, DType::kU8};
    const std::vector<Array> gates =
        run_all({"lstm_grad_gates",
                 {in[kLengths], out[3], in[kRecurrentWeight], given[0], given[1], given[2]},
                 {room, {{4 * layer.hidden}}},
                 {{"reverse", layer.reverse}, {"dy", true}, {"dh", true}, {"dc", true}}});

    // Along one random direction, by central differences of the reference.
    const auto expect_gradient = [&](int input, const Array& gradient) {
      const Array direction = random(gradient.shape);
      const auto objective = [&](double distance) {
        std::vector<Array> moved = in;
        for (int64_t i = 0; i < direction.size(); ++i) moved[input][i] += distance * direction[i];
        const std::vector<Array> results = reference(moved, layer.reverse);
        double sum = 0;
        for (const int output : {0, 1, 2}) {
          for (int64_t i = 0; i < given[output].size(); ++i) {
            sum += given[output][i] * results[output][i];
          }
        }
        return sum;
      };
      double slope = 0, squares = 0;
      for (int64_t i = 0; i < gradient.size(); ++i) {
        slope += gradient[i] * direction[i];
        squares += gradient[i] * gradient[i];
      }
      EXPECT_NEAR(slope, (objective(1e-5) - objective(-1e-5)) / 2e-5, 2e-5 * std::sqrt(squares))
          << "input " << input;
    };
    expect_gradient(kX, run({"lstm_grad_input",
                             {in[kLengths], gates[0], in[kInputWeight]},
                             {{in[kX].shape}},
                             {{"reverse", layer.reverse}}}));
    if (layer.biases > 0) expect_gradient(kRecurrentBias, gates[1]);
    for (const int weight : {kInputWeight, kRecurrentWeight}) {
      Call call{"lstm_grad_weight",
                {in[kLengths], gates[0], out[3]},
                {{in[weight].shape}},
                {{"recurrent", weight == kRecurrentWeight}}};
      Array gradient = call.outputs[0] = run(call);
      expect_gradient(weight, gradient);
      call.accumulate = true;
      for (double& value : gradient.values) value *= 2;
      EXPECT_TRUE(close(run(call), gradient, 1e-4));
    }
  }
}

TEST_P(Kernels, PadKeepsEachRowsStartAndFillsTheRest) {
  const Array ids{{3, 2}, {1, 2, 3, 4, 5, 6}, DType::kI64};
  const Array lengths = lengths_of({2, 0, 1});
  EXPECT_EQ(
      run({"pad", {ids, lengths}, {{{3, 3}, {}, DType::kI64}}, {{"fill", int64_t{-100}}}}).values,
      (std::vector<double>{1, 2, -100, -100, -100, -100, 5, -100, -100}));
  const Array x{{2, 2, 2}, {1, 2, 3, 4, kNaN, 6, 7, 8}};
  EXPECT_EQ(run({"pad", {x, lengths_of({1, 0})}, {{{2, 1, 2}}}}).values,
            (std::vector<double>{1, 2, 0, 0}));
}

TEST_P(Kernels, ALengthBeyondItsRowIsNamed) {
  auto in = inputs_for({{1, 2}, 2, 2, 2}, [&](const Shape& shape) { return random(shape); });
  in[kLengths][1] = 3;
  EXPECT_TRUE(throws_with<BadIndex>([&] { run(forward_call(in, false)); }, {"length 3", "0 to 2"}));
}

}  // namespace
}  // namespace sortie
