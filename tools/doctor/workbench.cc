#include "tools/doctor/workbench.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

namespace sortie::doctor {
namespace {

constexpr int64_t kAlignment = 256;
// NaN as a float, so that an element which a kernel leaves out, or reads by mistake, shows.
constexpr int kFiller = 0xff;
constexpr std::chrono::seconds kPatience(30);

}  // namespace

Workbench::Placed Workbench::place(const Sample& sample) {
  Placed placed{.bytes = kAlignment};
  for (const auto* arrays : {&sample.inputs, &sample.outputs}) {
    for (const Array& array : *arrays) {
      const Tensor tensor{nullptr, array.dtype, array.shape(sample.layout)};
      const size_t word = std::max(size_of(array.dtype), sizeof(float));
      placed.tensors.push_back(tensor);
      placed.offsets.push_back(placed.bytes + (sample.layout.aligned ? 0 : word));
      placed.bytes += round_up(static_cast<int64_t>(tensor.bytes()), kAlignment) + kAlignment;
    }
  }
  return placed;
}

Workbench::Workbench(Device& device, std::span<const Sample> samples)
    : device_(device), samples_(samples) {
  size_t bytes = 0;
  for (const Sample& sample : samples) {
    bytes = std::max(bytes, placed_.emplace_back(place(sample)).bytes);
  }
  memory_ = device.allocate(bytes);
  sent_ = device.allocate_staging(bytes);
  received_ = device.allocate_staging(bytes);
  for (size_t index = 0; index < samples.size(); ++index) {
    Placed& placed = placed_[index];
    for (size_t i = 0; i < placed.tensors.size(); ++i) {
      placed.tensors[i].data = memory_.get() + placed.offsets[i];
    }
    const std::span<const Tensor> tensors = placed.tensors;
    const size_t inputs = samples[index].inputs.size();
    placed.enqueue = samples[index].prepare(device, tensors.first(inputs), tensors.subspan(inputs));
  }
}

std::vector<Array> Workbench::run(size_t index) {
  const Sample& sample = samples_[index];
  const Placed& placed = placed_[index];
  const size_t inputs = sample.inputs.size();
  std::memset(sent_.get(), kFiller, placed.bytes);
  for (size_t i = 0; i < placed.tensors.size(); ++i) {
    const Array& array = i < inputs ? sample.inputs[i] : sample.outputs[i - inputs];
    if (array.bytes) std::ranges::copy(*array.bytes, sent_.get() + placed.offsets[i]);
  }

  device_.upload(memory_.get(), sent_.get(), placed.bytes);
  placed.enqueue();
  device_.download(received_.get(), memory_.get(), placed.bytes);
  device_.collect_faults();
  await([event = device_.record()] { return event.done(); }, "the device");
  device_.throw_faults();

  std::vector<Array> outputs = sample.outputs;
  for (size_t i = inputs; i < placed.tensors.size(); ++i) {
    const std::span values(received_.get() + placed.offsets[i], placed.tensors[i].bytes());
    outputs[i - inputs].bytes =
        std::make_shared<const std::vector<std::byte>>(values.begin(), values.end());
    std::ranges::copy(values, sent_.get() + placed.offsets[i]);
  }
  if (std::memcmp(sent_.get(), received_.get(), placed.bytes) != 0) {
    throw RunError("it wrote outside its outputs");
  }
  return outputs;
}

void await(const std::function<bool()>& done, const char* what) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw RunError(fmt::format("{} did not finish in {} s", what, kPatience.count()));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

}  // namespace sortie::doctor
