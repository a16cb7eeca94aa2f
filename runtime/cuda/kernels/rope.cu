// Turns feature i of each head together with feature i + head_dim / 2.
#include "kernels/rotary.h"
#include "runtime/cuda/kernels/common.cuh"
#include "runtime/cuda/kernels/table.cuh"

namespace sortie::cuda {
namespace {

// A thread takes one pair in all heads of a token, since they share the angle.
__global__ void rotate(int64_t width, Span<const float> frequencies, Span<const int64_t> positions,
                       Span<const float> x, Span<float> y) {
  const int64_t pairs = frequencies.size;
  for (int64_t i = grid_thread(); i < positions.size * pairs; i += grid_threads()) {
    const int64_t token = i / pairs;
    const float angle = static_cast<float>(positions[token]) * frequencies[i % pairs];
    const float cosine = cosf(angle);
    const float sine = sinf(angle);
    for (int64_t at = token * width + i % pairs; at < (token + 1) * width; at += 2 * pairs) {
      const float first = x[at];
      const float second = x[at + pairs];
      y[at] = fmaf(-second, sine, first * cosine);
      y[at + pairs] = fmaf(first, sine, second * cosine);
    }
  }
}

Kernel rope(const KernelSpec& spec, KernelContext& context) {
  return
      [&context, table = Table(rotary_frequencies(spec.attributes), context)](const Launch& call) {
        const auto positions = input<int64_t>(call, 1);
        launch("rope", rotate, blocks_for(positions.size * table.entries().size, kThreads, context),
               kThreads, context.stream(), call.inputs[0].shape.back(), table.entries(), positions,
               input(call, 0), output(call));
      };
}

}  // namespace

KernelTable rope_kernels() {
  static constexpr KernelType kKernels[] = {{"rope", rope}};
  return kKernels;
}

}  // namespace sortie::cuda
