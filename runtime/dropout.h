// Dropout's choices, as docs/kernels.md defines them. GPU kernels call the constexpr members.
#pragma once

#include <cstdint>

#include "base/random.h"
#include "sortie/operator.h"

namespace sortie {

class Dropout {
 public:
  explicit Dropout(const Attributes& attributes)
      : key_(static_cast<uint64_t>(attributes.integer("key", 0))) {
    const double p = attributes.number("p", 0);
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
