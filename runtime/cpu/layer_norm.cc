// A row's stats are its mean and the reciprocal of its standard deviation. rms_norm takes the
// mean to be 0, and has no shift.
#include <algorithm>
#include <cmath>

#include "runtime/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/layer_norm.cc"
#include "runtime/cpu/targets.h"
#include "runtime/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sortie::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Floats normalized(Floats x, const float* stats) {
  return (x - all(stats[0])) * all(stats[1]);
}

template <bool kCentered>
void normalize(const Launch& launch, Range rows, int64_t width, float eps) {
  const float* gain = input(launch, 1);
  const float* shift = kCentered ? input(launch, 2) : nullptr;
  const double per_element = 1.0 / static_cast<double>(std::max<int64_t>(width, 1));
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    const float* x = input(launch, 0) + row * width;
    float* y = output(launch, 0) + row * width;
    const double sum =
        kCentered ? sum_over({0, width}, [&](auto place) HWY_ATTR { return place.read(x); }) : 0;
    const auto mean = static_cast<float>(sum * per_element);
    const double squares = sum_over({0, width}, [&](auto place) HWY_ATTR {
      const Floats centered = place.read(x) - all(mean);
      return centered * centered;
    });
    const std::array stats{mean, 1 / std::sqrt(static_cast<float>(squares * per_element) + eps)};
    for_vectors({0, width}, [&](auto place) HWY_ATTR {
      const Floats unit = normalized(place.read(x), stats.data());
      place.write(hn::MulAdd(unit, place.read(gain), kCentered ? place.read(shift) : all(0)), y);
    });
    std::copy(stats.begin(), stats.end(), output(launch, 1) + 2 * row);
  }
}

template <bool kCentered>
Kernel norm(const KernelSpec& spec, Workers& workers) {
  const auto eps = static_cast<float>(spec.attributes.number("eps"));
  return [&workers, eps](const Launch& launch) {
    const int64_t width = launch.inputs[1].shape.elements();
    workers.split(launch.outputs[1].shape.elements() / 2, 3 * width,
                  [&](Part rows) { normalize<kCentered>(launch, rows, width, eps); });
  };
}

// dx is dy * gain, less its components along the directions that normalizing removes.
template <bool kCentered>
void write_input_gradient(const Launch& launch, Range rows, int64_t width) {
  const float* gain = input(launch, 2);
  const float per_element = 1.0F / static_cast<float>(std::max<int64_t>(width, 1));
  for (int64_t row = rows.begin; row < rows.end(); ++row) {
    const float* dy = input(launch, 0) + row * width;
    const float* x = input(launch, 1) + row * width;
    const std::array stats{input(launch, 3)[2 * row], input(launch, 3)[2 * row + 1]};
    float* dx = output(launch) + row * width;
    Floats along_ones = all(0);
    Floats along_x = all(0);
    for_vectors({0, width}, [&](auto place) HWY_ATTR {
      const Floats gained = place.read(dy) * place.read(gain);
      if constexpr (kCentered) along_ones += gained;
      along_x =
          hn::MulAdd(gained, place.padded(normalized(place.read(x), stats.data()), 0), along_x);
    });
    along_ones = all(sum_lanes(along_ones) * per_element);
    along_x = all(sum_lanes(along_x) * per_element);
    for_vectors({0, width}, [&](auto place) HWY_ATTR {
      const Floats centered = hn::MulSub(place.read(dy), place.read(gain), along_ones);
      const Floats unit = normalized(place.read(x), stats.data());
      place.write(hn::NegMulAdd(unit, along_x, centered) * all(stats[1]), dx);
    });
  }
}

template <bool kCentered>
Kernel norm_grad_input(const KernelSpec&, Workers& workers) {
  return [&workers](const Launch& launch) {
    const int64_t width = launch.inputs[2].shape.elements();
    workers.split(launch.inputs[3].shape.elements() / 2, 3 * width,
                  [&](Part rows) { write_input_gradient<kCentered>(launch, rows, width); });
  };
}

void add_gain_gradient(const Launch& launch, int64_t rows, int64_t width, Range columns) {
  const float* dy = input(launch, 0);
  const float* x = input(launch, 1);
  const float* stats = input(launch, 2);
  add_rows(rows, columns, output(launch), [&](int64_t row, auto place) HWY_ATTR {
    return place.read(dy + row * width) * normalized(place.read(x + row * width), stats + 2 * row);
  });
}

Kernel layer_norm_grad_gain(const KernelSpec& spec, Workers& workers) {
  return [&workers, accumulate = spec.accumulate](const Launch& launch) {
    const int64_t width = launch.outputs[0].shape.elements();
    const int64_t rows = launch.inputs[2].shape.elements() / 2;
    if (!accumulate) std::fill_n(output(launch), width, 0.0F);
    workers.split(width, 2 * rows,
                  [&](Part columns) { add_gain_gradient(launch, rows, width, columns); });
  };
}

KernelTable kernels() {
  static constexpr KernelType kKernels[] = {
      {"layer_norm", norm<true>},
      {"layer_norm_grad_input", norm_grad_input<true>},
      {"layer_norm_grad_gain", layer_norm_grad_gain},
      {"rms_norm", norm<false>},
      {"rms_norm_grad_input", norm_grad_input<false>},
  };
  return kKernels;
}

}  // namespace
}  // namespace sortie::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sortie::cpu {

HWY_EXPORT(kernels);

KernelTable layer_norm_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace sortie::cpu
#endif
