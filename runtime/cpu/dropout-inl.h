// Dropout's choices, as docs/kernels.md defines them. Compiled once for each instruction set.
#if defined(SORTIE_RUNTIME_CPU_DROPOUT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SORTIE_RUNTIME_CPU_DROPOUT_INL_H_
#undef SORTIE_RUNTIME_CPU_DROPOUT_INL_H_
#else
#define SORTIE_RUNTIME_CPU_DROPOUT_INL_H_
#endif

#include "base/random.h"
#include "runtime/cpu/vectors-inl.h"
#include "sortie/operator.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {

class Dropout {
 public:
  explicit Dropout(const Attributes& attributes)
      : key_(static_cast<uint64_t>(attributes.integer("key", 0))) {
    const double p = attributes.number("p", 0);
    threshold_ = static_cast<int32_t>(p * 0x1p24);
    gain_ = p < 1 ? static_cast<float>(1 / (1 - p)) : 0;
  }

  bool active() const { return threshold_ > 0; }

  uint64_t stream(int64_t step, int64_t row) const {
    return random_bits(random_bits(key_, step), row);
  }

  // What the elements of `stream` from `place` on are multiplied by: 0, or 1 / (1 - p). The hash
  // is MurmurHash3's finalizer, with half of the stream's key going in before each multiplication.
  HWY_INLINE Floats factors(uint64_t stream, int64_t place) const {
    auto bits = hn::Iota(kU32, 0) + hn::Set(kU32, static_cast<uint32_t>(stream + place));
    bits = (bits ^ hn::ShiftRight<16>(bits)) * hn::Set(kU32, 0x85ebca6bU);
    bits = bits ^ hn::Set(kU32, static_cast<uint32_t>(stream >> 32U));
    bits = (bits ^ hn::ShiftRight<13>(bits)) * hn::Set(kU32, 0xc2b2ae35U);
    const auto dropped = hn::BitCast(kI32, hn::ShiftRight<8>(bits)) < hn::Set(kI32, threshold_);
    return hn::IfThenZeroElse(hn::RebindMask(kF32, dropped), all(gain_));
  }

 private:
  uint64_t key_;
  int32_t threshold_;
  float gain_;
};

}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
