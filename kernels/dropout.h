// Dropout's choices, which all devices make alike. GPU kernels call the constexpr members.
//
// A choice depends only on `key`, the step, the row in the global batch (0 for a tensor without
// rows) and the element's place in the whole row. Attention takes the sub-stream of the head in the
// whole tensor, of that the key's, and the query as the place. Elements are multiplied, so a
// dropped NaN stays NaN.
#pragma once

#include <cstdint>

#include "base/random.h"
#include "sortie/operator.h"

namespace sortie {

class Dropout {
 public:
  explicit Dropout(const Attributes& attributes)
      : key_(static_cast<uint64_t>(attributes.integer("key"))) {
    const double p = attributes.number("p");
    threshold_ = static_cast<int32_t>(p * 0x1p24);
    gain_ = p < 1 ? static_cast<float>(1 / (1 - p)) : 0;
  }

  constexpr bool active() const { return threshold_ > 0; }

  constexpr uint64_t stream(int64_t step, int64_t row) const {
    return random_bits(random_bits(key_, step), row);
  }

  // What the element of `stream` at `place` is multiplied by: 0, or 1 / (1 - p). The hash is
  // MurmurHash3's finalizer, with half of the stream's key going in before each multiplication.
  constexpr float factor(uint64_t stream, int64_t place) const {
    auto bits = static_cast<uint32_t>(stream + place);
    bits = (bits ^ (bits >> 16U)) * kFirstMultiplier ^ static_cast<uint32_t>(stream >> 32U);
    bits = (bits ^ (bits >> 13U)) * kSecondMultiplier;
    return static_cast<int32_t>(bits >> 8U) < threshold_ ? 0.0F : gain_;
  }

 protected:
  static constexpr uint32_t kFirstMultiplier = 0x85ebca6bU;
  static constexpr uint32_t kSecondMultiplier = 0xc2b2ae35U;

  uint64_t key_;
  int32_t threshold_;
  float gain_;
};

}  // namespace sortie
