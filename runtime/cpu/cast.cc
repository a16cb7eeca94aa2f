#include <array>

#include "runtime/conversions.h"
#include "runtime/cpu/kernels.h"

namespace sortie::cpu {
namespace {

template <typename From, typename To>
void convert(const Launch& launch) {
  const From* x = input<From>(launch, 0);
  To* y = output<To>(launch);
  const int64_t elements = launch.outputs[0].shape.elements();
  for (int64_t i = 0; i < elements; ++i) y[i] = element_for<To>(number_in(x[i]));
}

// The types are in the order of DType, which counts from 1.
template <typename... Types>
struct Conversions {
  template <typename From>
  static constexpr std::array kFrom{convert<From, Types>...};
  static constexpr std::array kAll{kFrom<Types>...};
};

Kernel cast(const KernelSpec& spec, Workers&) {
  using Table = Conversions<float, int64_t, Bool, int32_t, uint8_t, double, Float16, BFloat16>;
  return Table::kAll.at(static_cast<size_t>(spec.inputs[0].dtype) - 1)
      .at(static_cast<size_t>(spec.outputs[0].dtype) - 1);
}

}  // namespace

KernelTable cast_kernels() {
  static constexpr KernelType kKernels[] = {
      {"cast", cast},
  };
  return kKernels;
}

}  // namespace sortie::cpu
