// The only launches whose arguments change from step to step.
#include "runtime/cuda/kernels/common.cuh"

namespace sortie::cuda {
namespace {

template <typename Scalars>
__global__ void assign(Scalars value, Span<Scalars> to) {
  to[0] = value;
}

}  // namespace

template <typename Scalars>
void write_scalars(const Scalars& value, Scalars* to, cudaStream_t stream) {
  launch("the step's scalars", assign<Scalars>, 1, 1, stream, value, Span<Scalars>{to, 1});
}

template void write_scalars(const StepScalars&, StepScalars*, cudaStream_t);
template void write_scalars(const BiasCorrections&, BiasCorrections*, cudaStream_t);

}  // namespace sortie::cuda
