// Conversions between dtypes. Floats round to the nearest, ties to even. To an integer, a float is
// truncated and saturates, with NaN as 0; another integer wraps.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define SORTIE_ANY_DEVICE __host__ __device__
#else
#define SORTIE_ANY_DEVICE
#endif

namespace sortie {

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

  SORTIE_ANY_DEVICE static ShortFloat nearest(double value) {
    int magnitude = kInfinity;
    if (std::isnan(value)) {
      magnitude += kOne / 2;
    } else if (std::isfinite(value)) {
      // Subnormal numbers share the least exponent, and rounding up may carry into the next.
      const int exponent = std::max(std::ilogb(value), int{kLeastExponent});
      const double units = std::nearbyint(std::ldexp(std::abs(value), kFractionBits - exponent));
      magnitude =
          std::min((exponent - kLeastExponent) * kOne + static_cast<int>(units), int{kInfinity});
    }
    return {static_cast<uint16_t>(magnitude + (std::signbit(value) ? kSign : 0))};
  }

  SORTIE_ANY_DEVICE double value() const {
    const int magnitude = bits % kSign;
    const int binade = std::max(magnitude / kOne - 1, 0);
    double result = std::ldexp(magnitude - binade * kOne, binade + kLeastExponent - kFractionBits);
    if (magnitude >= kInfinity) result = magnitude == kInfinity ? HUGE_VAL : std::nan("");
    return bits >= kSign ? -result : result;
  }

  uint16_t bits;
};

using Float16 = ShortFloat<10>;
using BFloat16 = ShortFloat<7>;

template <typename From>
SORTIE_ANY_DEVICE auto number_in(From element) {
  if constexpr (std::is_same_v<From, Bool>) {
    return element.byte != 0 ? 1 : 0;
  } else if constexpr (std::is_class_v<From>) {
    return element.value();
  } else {
    return element;
  }
}

template <typename To, typename Number>
SORTIE_ANY_DEVICE To element_for(Number number) {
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

}  // namespace sortie
