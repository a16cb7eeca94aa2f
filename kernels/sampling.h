// How a token is chosen. GPU kernels call the constexpr members.
//
// Top-k and top-p each become a lowest logit, so equal logits stay or go together. The tokens that
// are left race, each with the weight exp((logit - largest logit) / temperature), which draws from
// the softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/random.h"
#include "sortie/operator.h"

namespace sortie {

// Lowers a logit of either sign, if the penalty is above 1.
constexpr float penalized(float logit, float penalty) {
  return logit < 0 ? logit * penalty : logit / penalty;
}

struct Sampling {
  explicit Sampling(const Attributes& attributes)
      : key(static_cast<uint64_t>(attributes.integer("key"))),
        sharpness(static_cast<float>(std::clamp<double>(1 / attributes.number("temperature"),
                                                        std::numeric_limits<float>::min(),
                                                        std::numeric_limits<float>::max()))),
        top_k(attributes.integer("top_k")),
        top_p(attributes.number("top_p")) {}

  constexpr uint64_t draw(int64_t stream, int64_t position) const {
    return random_bits(random_bits(key, stream), position);
  }

  uint64_t key;
  float sharpness;  // 1 / temperature
  int64_t top_k;
  double top_p;
};

// Each token finishes after an exponential time of its own, divided by its weight, and the first
// wins. Unlike a walk along cumulative sums, rounding in the logits then matters only in a near
// tie.
struct Race {
  constexpr void enter(uint64_t draw, int64_t token, double weight) {
    const auto bits = static_cast<int64_t>(random_bits(draw, token) >> 12U);
    const double uniform = (static_cast<double>(bits) + 0.5) * 0x1p-52;
    // As -log(1 - u) > u, nearly every token loses without a logarithm.
    if (weight <= speed * uniform) return;
    const double own = weight / -::log1p(-uniform);
    if (own <= speed) return;
    speed = own;
    winner = token;
  }

  int64_t winner = 0;
  double speed = 0;
};

// Turns a float's bits into an integer that sorts as the float does, and back. A bisection over
// these finds where top-k or top-p cuts in 32 passes, without sorting anything.
constexpr int32_t rank_of(int32_t bits) {
  return bits < 0 ? std::numeric_limits<int32_t>::min() - bits - 1 : bits;
}

// The last rank up to `high` for which `holds`, or else `low`.
template <typename Holds>
constexpr int32_t last_rank_that(int32_t low, int32_t high, Holds holds) {
  while (low < high) {
    const auto middle = static_cast<int32_t>(high - (int64_t{high} - low) / 2);
    if (holds(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

}  // namespace sortie
