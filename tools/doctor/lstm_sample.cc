#include "tools/doctor/lstm_sample.h"

#include <memory>
#include <utility>

#include "base/lstm.h"

namespace sortie::doctor {
namespace {

enum Name {
  // The inputs, in the order of LstmOperands.
  kX,
  kLengths,
  kInputWeight,
  kRecurrentWeight,
  kBias,
  kDy,
  // What the kernels make.
  kY,
  kH,
  kC,
  kSaved,
  kGates,
  kDbias,
  kDx,
  kDw,
};

struct Step {
  std::string type;
  std::vector<Name> inputs;
  std::vector<Name> outputs;
  Attributes attributes = {};
};

// The tensors in `shown` are the sample's outputs. It allocates the others that the steps make.
Sample chain(const Layout& layout, const std::vector<Array>& arrays, const std::vector<Step>& steps,
             const std::vector<Name>& shown) {
  Sample sample{steps.back().type, layout, {arrays.begin(), arrays.begin() + kY}, {}, {}};
  for (const Name name : shown) sample.outputs.push_back(arrays[name]);
  sample.prepare = [=](Device& device, std::span<const Tensor> from, std::span<const Tensor> to) {
    std::vector<Tensor> tensors(from.begin(), from.end());
    std::vector<std::shared_ptr<std::byte>> memory;
    for (size_t name = kY; name < arrays.size(); ++name) {
      Tensor& tensor =
          tensors.emplace_back(Tensor{nullptr, arrays[name].dtype, arrays[name].shape(layout)});
      tensor.data = memory.emplace_back(device.allocate(tensor.bytes())).get();
    }
    for (size_t i = 0; i < shown.size(); ++i) tensors[shown[i]] = to[i];

    std::vector<std::function<void()>> launches;
    for (const Step& step : steps) {
      KernelSpec spec{step.type, step.attributes, {}, {}, false, layout.rows};
      std::vector<Tensor> inputs;
      std::vector<Tensor> outputs;
      for (const Name name : step.inputs) {
        spec.inputs.push_back({arrays[name].dtype, arrays[name].shard});
        inputs.push_back(tensors[name]);
      }
      for (const Name name : step.outputs) {
        spec.outputs.push_back({arrays[name].dtype, arrays[name].shard});
        outputs.push_back(tensors[name]);
      }
      launches.emplace_back([run = device.make_kernel(spec), inputs, outputs] {
        run({inputs, outputs});
      });
    }
    return [launches, kept = std::move(memory)] {
      for (const auto& launch : launches) launch();
    };
  };
  return sample;
}

}  // namespace

std::vector<Sample> lstm_samples(const Layout& layout, const LstmOperands& operands) {
  const Shape& weight = operands.input_weight.shard.whole();
  const int64_t hidden = weight[0] / lstm::kGates;
  const auto blank = [](const Shape& shape, DType dtype = DType::kF32) {
    return Array{dtype, Shard(shape, {}, 1, 0), nullptr};
  };
  const std::vector<Array> arrays{
      operands.x,
      operands.lengths,
      operands.input_weight,
      operands.recurrent_weight,
      operands.bias,
      operands.dy,
      blank(operands.dy.shard.whole()),
      blank({kBatch, hidden}),
      blank({kBatch, hidden}),
      blank({kBatch, layout.length, lstm::saved_bytes(weight[1], hidden)}, DType::kU8),
      blank({kBatch, layout.length, lstm::gradient_bytes(hidden)}, DType::kU8),
      blank({weight[0]}),
      blank(operands.x.shard.whole()),
      blank(weight)};
  const Step forward{
      "lstm", {kX, kLengths, kInputWeight, kRecurrentWeight, kBias}, {kY, kH, kC, kSaved}};
  const Step gates{"lstm_grad_gates",
                   {kLengths, kSaved, kRecurrentWeight, kDy},
                   {kGates, kDbias},
                   {{"dy", true}}};
  const Step dx{"lstm_grad_input", {kLengths, kGates, kInputWeight}, {kDx}};
  const Step dw{"lstm_grad_weight", {kLengths, kGates, kSaved}, {kDw}};
  return {chain(layout, arrays, {forward}, {kY, kH, kC}),
          chain(layout, arrays, {forward, gates}, {kDbias}),
          chain(layout, arrays, {forward, gates, dx}, {kDx}),
          chain(layout, arrays, {forward, gates, dw}, {kDw})};
}

}  // namespace sortie::doctor
