#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>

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

template <typename Float>
void compare_floats(const Array& got, const Array& wanted, size_t output, double tolerance) {
  const auto at = [](const Array& array, size_t index) {
    Float value;
    std::memcpy(&value, array.bytes->data() + index * sizeof value, sizeof value);
    return value;
  };
  const size_t count = wanted.bytes->size() / sizeof(Float);
  Float largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(at(wanted, i)));
  for (size_t i = 0; i < count; ++i) {
    if (std::abs(at(got, i) - at(wanted, i)) <= tolerance * largest) continue;
    throw RunError(fmt::format("element {} of output {} is {}, but {} on one CPU thread", i, output,
                               at(got, i), at(wanted, i)));
  }
}

void compare(const Array& got, const Array& wanted, size_t output, double tolerance) {
  if (got.dtype == DType::kF32) return compare_floats<float>(got, wanted, output, tolerance);
  if (got.dtype == DType::kF64) return compare_floats<double>(got, wanted, output, tolerance);
  const auto differs = std::ranges::mismatch(*got.bytes, *wanted.bytes).in1;
  if (differs == got.bytes->end()) return;
  throw RunError(fmt::format("element {} of output {} differs from that on one CPU thread",
                             (differs - got.bytes->begin()) / size_of(got.dtype), output));
}

Faults types_without(std::span<const Sample> samples) {
  Faults faults;
  for (const std::string& type : cpu_kernel_types()) {
    if (std::ranges::find(samples, type, &Sample::type) != samples.end()) continue;
    faults.push_back(type + ": it has no sample in tools/doctor/samples.cc");
  }
  return faults;
}

}  // namespace

std::vector<Sample> make_samples(SampleSize size) {
  const bool large = size == SampleSize::kLarge;
  std::vector<Sample> samples =
      make_samples({.rows = large ? 26 : 2, .length = 40, .heads = 2, .head_dim = 32});
  std::ranges::move(
      make_samples(
          {.rows = large ? 83 : 3, .length = 21, .heads = 3, .head_dim = 13, .aligned = false}),
      std::back_inserter(samples));
  return samples;
}

Faults test_kernels(Device& device, Precision precision, std::span<const Sample> samples) {
  const bool all = precision == Precision::kFp32;
  Faults faults = all ? types_without(samples) : Faults{};
  std::vector<Sample> chosen;
  std::ranges::copy_if(samples, std::back_inserter(chosen),
                       [&](const Sample& sample) { return all || sample.multiplies; });

  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  Workbench reference(*cpu, chosen);
  Workbench tested(device, chosen);
  for (size_t index = 0; index < chosen.size(); ++index) {
    const Sample& sample = chosen[index];
    try {
      const std::vector<Array> wanted = reference.run(index);
      const std::vector<Array> got = tested.run(index);
      for (size_t i = 0; i < got.size(); ++i)
        compare(got[i], wanted[i], i, tolerance_of(precision));
    } catch (const RunError& error) {
      faults.push_back(fmt::format("{} on {}: {}", sample.type,
                                   to_string(sample.layout.activations()), error.what()));
    }
  }
  return faults;
}

}  // namespace sortie::doctor
