// Conversions between dtypes. Floats round to the nearest, ties to even. To an integer, a float is
// truncated and saturates, with NaN as 0; another integer wraps.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include "runtime/cpu/kernels.h"

namespace sortie::cpu {
namespace {

struct Bool {
  uint8_t byte;
};

// Sixteen bits in IEEE 754's layout.
template <int kFractionBits>
struct ShortFloat {
  static constexpr int kOne = 1 << kFractionBits;
  static constexpr int kSign = 0x8000;
  static constexpr int kInfinity = kSign - kOne;
  static constexpr int kLeastExponent = 2 - kSign / kOne / 2;

  static ShortFloat nearest(double value) {
    int magnitude = kInfinity;
    if (std::isnan(value)) {
      magnitude += kOne / 2;
    } else if (std::isfinite(value)) {
      // Subnormal numbers share the least exponent, and rounding up may carry into the next.
      const int exponent = std::max(std::ilogb(value), kLeastExponent);
      const double units = std::nearbyint(std::ldexp(std::abs(value), kFractionBits - exponent));
      magnitude = std::min((exponent - kLeastExponent) * kOne + static_cast<int>(units), kInfinity);
    }
    return {static_cast<uint16_t>(magnitude + (std::signbit(value) ? kSign : 0))};
  }

  double value() const {
    const int magnitude = bits % kSign;
    const int binade = std::max(magnitude / kOne - 1, 0);
    double result = std::ldexp(magnitude - binade * kOne, binade + kLeastExponent - kFractionBits);
    if (magnitude >= kInfinity) result = magnitude == kInfinity ? HUGE_VAL : std::nan("");
    return bits >= kSign ? -result : result;
  }

  uint16_t bits;
};

template <typename From>
auto number_in(From element) {
  if constexpr (std::is_same_v<From, Bool>) {
    return element.byte != 0 ? 1 : 0;
  } else if constexpr (std::is_class_v<From>) {
    return element.value();
  } else {
    return element;
  }
}

template <typename To, typename Number>
To element_for(Number number) {
  if constexpr (std::is_same_v<To, Bool>) {
    return {number != 0};
  } else if constexpr (std::is_class_v<To>) {
    return To::nearest(static_cast<double>(number));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<Number>) {
    using Limits = std::numeric_limits<To>;
    if (number >= static_cast<Number>(Limits::max())) return Limits::max();
    if (number <= static_cast<Number>(Limits::min())) return Limits::min();
    return std::isnan(number) ? 0 : static_cast<To>(number);
  } else {
    return static_cast<To>(number);
  }
}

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
  using Table =
      Conversions<float, int64_t, Bool, int32_t, uint8_t, double, ShortFloat<10>, ShortFloat<7>>;
  return Table::kAll.at(static_cast<size_t>(spec.inputs[0].dtype) - 1)
      .at(static_cast<size_t>(spec.outputs[0].dtype) - 1);
}

constexpr KernelType kKernels[] = {
    {"cast", cast},
};

}  // namespace

KernelTable cast_kernels() {
  return kKernels;
}

}  // namespace sortie::cpu
