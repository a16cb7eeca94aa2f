// Dropout's choices, a vector at a time. Compiled once for each instruction set.
#if defined(SORTIE_RUNTIME_CPU_DROPOUT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SORTIE_RUNTIME_CPU_DROPOUT_INL_H_
#undef SORTIE_RUNTIME_CPU_DROPOUT_INL_H_
#else
#define SORTIE_RUNTIME_CPU_DROPOUT_INL_H_
#endif

#include "kernels/dropout.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {

class Dropout : public sortie::Dropout {
 public:
  using sortie::Dropout::Dropout;

  // factor() for the elements from `place` on.
  HWY_INLINE Floats factors(uint64_t stream, int64_t place) const {
    auto bits = hn::Iota(kU32, 0) + hn::Set(kU32, static_cast<uint32_t>(stream + place));
    bits = (bits ^ hn::ShiftRight<16>(bits)) * hn::Set(kU32, kFirstMultiplier);
    bits = bits ^ hn::Set(kU32, static_cast<uint32_t>(stream >> 32U));
    bits = (bits ^ hn::ShiftRight<13>(bits)) * hn::Set(kU32, kSecondMultiplier);
    const auto dropped = hn::BitCast(kI32, hn::ShiftRight<8>(bits)) < hn::Set(kI32, threshold_);
    return hn::IfThenZeroElse(hn::RebindMask(kF32, dropped), all(gain_));
  }
};

}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
