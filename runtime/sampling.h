// How `sample` chooses, as docs/kernels.md defines it. GPU kernels call the constexpr members.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "base/random.h"
#include "sortie/operator.h"

namespace sortie {

struct Sampling {
  explicit Sampling(const Attributes& attributes)
      : key(static_cast<uint64_t>(attributes.integer("key", 0))),
        sharpness(static_cast<float>(std::clamp<double>(1 / attributes.number("temperature", 1),
                                                        std::numeric_limits<float>::min(),
                                                        std::numeric_limits<float>::max()))),
        top_k(attributes.integer("top_k", 0)),
        top_p(attributes.number("top_p", 1)) {}

  constexpr uint64_t draw(int64_t stream, int64_t position) const {
    return random_bits(random_bits(key, stream), position);
  }

  // Strictly between 0 and 1.
  static constexpr double uniform(uint64_t draw, int64_t token) {
    return (static_cast<double>(static_cast<int64_t>(random_bits(draw, token) >> 12U)) + 0.5) *
           0x1p-52;
  }

  uint64_t key;
  float sharpness;  // 1 / temperature
  int64_t top_k;
  double top_p;
};

// Turns a float's bits into an integer that sorts as the float does, and back. A bisection over
// these finds where top-k or top-p cuts in 32 passes, without sorting anything.
constexpr int32_t rank_of(int32_t bits) {
  return bits < 0 ? std::numeric_limits<int32_t>::min() - bits - 1 : bits;
}

}  // namespace sortie
