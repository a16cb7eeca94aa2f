#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/cpu/cpu_device.h"
#include "tools/doctor/self_test.h"
#include "tools/doctor/workbench.h"

namespace sortie::doctor {
namespace {

// As a share of a tensor's largest value. tf32 keeps 11 bits of each factor, and bf16 keeps 8.
double tolerance_of(Precision precision) {
  if (precision == Precision::kFp32) return 0x1p-14;
  return precision == Precision::kTf32 ? 0x1p-8 : 0x1p-5;
}

using Bytes = std::span<const std::byte>;

template <typename Float>
void compare_floats(Bytes got, Bytes wanted, std::string_view name, double tolerance) {
  const auto at = [](Bytes bytes, size_t index) {
    Float value;
    std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
    return value;
  };
  const size_t count = wanted.size() / sizeof(Float);
  Float largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(at(wanted, i)));
  for (size_t i = 0; i < count; ++i) {
    if (std::abs(at(got, i) - at(wanted, i)) <= tolerance * largest) continue;
    throw RunError(fmt::format("element {} of {} is {}, but {} on one CPU thread", i, name,
                               at(got, i), at(wanted, i)));
  }
}

void compare(Bytes got, Bytes wanted, const SampleTensor& tensor, double tolerance) {
  const DType dtype = tensor.type.dtype;
  if (dtype == DType::kF32) return compare_floats<float>(got, wanted, tensor.name, tolerance);
  if (dtype == DType::kF64) return compare_floats<double>(got, wanted, tensor.name, tolerance);
  const auto differs = std::ranges::mismatch(got, wanted).in1;
  if (differs == got.end()) return;
  throw RunError(fmt::format("element {} of {} differs from that on one CPU thread",
                             (differs - got.begin()) / size_of(dtype), tensor.name));
}

}  // namespace

Faults test_kernels(Device& device, Precision precision, std::span<const Sample> samples) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  Workbench reference(*cpu);
  Workbench tested(device);
  Faults faults;
  for (const Sample& sample : samples) {
    if (precision != Precision::kFp32 && !sample.multiplies) continue;
    Contents start;
    for (const SampleTensor& tensor : sample.tensors) start.push_back(tensor.contents());
    try {
      const Contents wanted = reference.run(sample, start);
      const Contents got = tested.run(sample, start);
      for (size_t i = 0; i < got.size(); ++i) {
        if (sample.tensors[i].role != SampleTensor::Role::kResult) continue;
        compare(got[i], wanted[i], sample.tensors[i], tolerance_of(precision));
      }
    } catch (const RunError& error) {
      faults.push_back(
          fmt::format("{} on {}: {}", sample.type, to_string(sample.activations), error.what()));
    }
  }
  return faults;
}

}  // namespace sortie::doctor
