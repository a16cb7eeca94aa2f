// The self-test must be able to fail.
#include "tools/doctor/self_test.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <utility>

#include "runtime/cpu/cpu_device.h"

namespace sortie::doctor {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

// The faults found when `spoil` follows the first sample of `type` on the device under test.
Faults faults_after(const std::string& type, Precision precision,
                    const std::function<void(std::span<float>)>& spoil) {
  const std::unique_ptr<Device> device = make_cpu_device(1);
  const std::vector<Sample> samples = make_samples(SampleSize::kSmall);
  Sample sample = *std::ranges::find(samples, type, &Sample::type);
  const auto result =
      std::ranges::find(sample.tensors, SampleTensor::Role::kResult, &SampleTensor::role) -
      sample.tensors.begin();
  sample.prepare = [&, prepare = sample.prepare](Device& on, std::span<const Tensor> tensors) {
    return [&, run = prepare(on, tensors), tested = &on == device.get(), output = tensors[result]] {
      run();
      if (tested) spoil(output.values<float>());
    };
  };
  return test_kernels(*device, precision, {&sample, 1});
}

auto scale_by(float factor) {
  return [factor](std::span<float> values) {
    for (float& value : values) value *= factor;
  };
}

TEST(SelfTest, NamesTheKernelAndElementThatAreWrong) {
  EXPECT_THAT(faults_after("gelu", Precision::kFp32, [](auto y) { y[77] += 0.001F; }),
              ElementsAre(AllOf(StartsWith("gelu on [2, 40, 64]"), HasSubstr("element 77 "))));
  EXPECT_THAT(faults_after("adamw", Precision::kFp32, [](auto y) { y.back() = std::nanf(""); }),
              ElementsAre(AllOf(StartsWith("adamw"), HasSubstr("nan"))));
}

TEST(SelfTest, SeesAWriteBeyondAnOutput) {
  EXPECT_THAT(faults_after("relu", Precision::kFp32, [](auto y) { *(y.data() + y.size()) = 0; }),
              ElementsAre(HasSubstr("outside its outputs")));
}

TEST(SelfTest, AllowsEachPrecisionItsRoundingAndNoMore) {
  for (const auto& [precision, rounding] :
       {std::pair{Precision::kFp32, 1e-5F}, {Precision::kTf32, 1e-3F}, {Precision::kBf16, 1e-2F}}) {
    EXPECT_THAT(faults_after("linear", precision, scale_by(1 + rounding)), IsEmpty());
    EXPECT_THAT(faults_after("linear", precision, scale_by(1 + 10 * rounding)),
                ElementsAre(StartsWith("linear on")));
  }
}

TEST(SelfTest, SeesRingsWhoseMembersAreSwapped) {
  struct Swapping : RingLibrary {
    explicit Swapping(const RingContext& context) : real(make_shared_memory_library(context)) {}
    std::unique_ptr<Ring> connect(const RingSpec& spec) override {
      if (spec.link) return real->connect(spec);
      return real->connect({spec.name, {1, 0}, 1 - spec.index, false, spec.bytes});
    }
    std::unique_ptr<RingLibrary> real;
  };
  const Faults faults = test_rings(
      {[](int) { return make_cpu_device(1); },
       [](const RingContext& context, int) { return std::make_unique<Swapping>(context); }});
  for (const char* operation : {"all-gather", "reduce-scatter", "broadcast"}) {
    EXPECT_THAT(faults, Contains(StartsWith(operation)));
  }
}

}  // namespace
}  // namespace sortie::doctor
