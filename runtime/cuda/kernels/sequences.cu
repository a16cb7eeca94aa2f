// Rows of which only the start is real.
#include "runtime/cuda/kernels/lengths.cuh"

namespace sortie::cuda {
namespace {

struct Padding {
  int64_t x_positions;
  int64_t y_positions;
  int64_t words;  // of a position
  int64_t fill;
};

template <typename Word>
__global__ void pad_rows(Padding shape, int check, Span<const int64_t> lengths, Span<const Word> x,
                         Span<Word> y, Faults faults) {
  const int64_t most =
      shape.x_positions < shape.y_positions ? shape.x_positions : shape.y_positions;
  const int64_t row_words = shape.y_positions * shape.words;
  for (int64_t i = grid_thread(); i < y.size; i += grid_threads()) {
    const int64_t row = i / row_words;
    const int64_t within = i % row_words;
    const bool real = within < checked_length(lengths, row, most, check, faults) * shape.words;
    y[i] = real ? x[row * shape.x_positions * shape.words + within] : static_cast<Word>(shape.fill);
  }
}

template <typename Word>
Kernel pad_words(const KernelSpec& spec, KernelContext& context) {
  return [&context, fill = spec.attributes.integer("fill"),
          check = add_length_check(spec.inputs[0].shard.local()[1], context)](const Launch& call) {
    const Shape& x = call.inputs[0].shape;
    const Span<Word> y = output<Word>(call);
    launch("pad", pad_rows<Word>, blocks_for(y.size, kThreads, context), kThreads, context.stream(),
           Padding{x[1], call.outputs[0].shape[1], x.elements(2), fill}, check,
           input<int64_t>(call, 1), input<Word>(call, 0), y, Faults(context));
  };
}

Kernel pad(const KernelSpec& spec, KernelContext& context) {
  switch (size_of(spec.inputs[0].dtype)) {
    case 1:
      return pad_words<uint8_t>(spec, context);
    case 2:
      return pad_words<uint16_t>(spec, context);
    case 4:
      return pad_words<uint32_t>(spec, context);
    default:
      return pad_words<int64_t>(spec, context);
  }
}

}  // namespace

KernelTable sequence_kernels() {
  static constexpr KernelType kKernels[] = {{"pad", pad}};
  return kKernels;
}

}  // namespace sortie::cuda
