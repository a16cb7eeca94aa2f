// The activations that several kernels share. Compiled once for each instruction set.
#if defined(SORTIE_RUNTIME_CPU_ACTIVATIONS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SORTIE_RUNTIME_CPU_ACTIVATIONS_INL_H_
#undef SORTIE_RUNTIME_CPU_ACTIVATIONS_INL_H_
#else
#define SORTIE_RUNTIME_CPU_ACTIVATIONS_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>

#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {

HWY_INLINE Floats tanh(Floats x) {
  // Highway's Tanh is not defined for NaN, nor for infinities. It is 1 long before 20.
  const auto is_nan = hn::IsNaN(x);
  const Floats bounded = hn::Clamp(hn::IfThenZeroElse(is_nan, x), all(-20), all(20));
  return hn::IfThenElse(is_nan, x, hn::Tanh(kF32, bounded));
}

HWY_INLINE Floats tanh_grad(Floats dy, Floats y) {
  return dy * hn::NegMulAdd(y, y, all(1));
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_nonpositive(hn::Or(x, hn::SignBit(kF32)));
  return hn::IfThenElse(x < all(0), small, all(1)) / (all(1) + small);
}

HWY_INLINE Floats sigmoid_grad(Floats dy, Floats y) {
  return dy * hn::NegMulAdd(y, y, y);
}

}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
