// A linear layer's three products.
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/multiplier.h"

namespace sortie::cpu {
namespace {

Matrix matrix_of(const Tensor& tensor) {
  return {static_cast<const float*>(tensor.data), tensor.shape.back()};
}

// The first input times the weight or its transpose, plus the bias if there is one.
Kernel times_weight(const KernelSpec& spec, Workers& workers, bool transpose) {
  return [transpose, multiply = Multiplier(spec.inputs[1], Multiplier::kLargestOwnWeight, workers)](
             const Launch& launch) {
    const Tensor& x = launch.inputs[0];
    const Matrix weight = matrix_of(launch.inputs[1]);
    const int64_t columns = launch.outputs[0].shape.back();
    multiply({leading_elements(x.shape), columns, x.shape.back(), matrix_of(x),
              transpose ? weight.transposed() : weight, output(launch), columns,
              Matrix{launch.inputs.size() > 2 ? input(launch, 2) : nullptr, 0}});
  };
}

Kernel linear(const KernelSpec& spec, Workers& workers) {
  return times_weight(spec, workers, !spec.attributes.flag("transposed"));
}

Kernel linear_grad_input(const KernelSpec& spec, Workers& workers) {
  return times_weight(spec, workers, spec.attributes.flag("transposed"));
}

Kernel linear_grad_weight(const KernelSpec& spec, Workers& workers) {
  return [transposed = spec.attributes.flag("transposed"), accumulate = spec.accumulate,
          multiply = Multiplier(spec.outputs[0], Multiplier::kLargestOwnGradient, workers)](
             const Launch& launch) {
    const Tensor& left = launch.inputs[transposed ? 1 : 0];
    const Tensor& right = launch.inputs[transposed ? 0 : 1];
    const int64_t columns = right.shape.back();
    const Product product{left.shape.back(),
                          columns,
                          leading_elements(left.shape),
                          matrix_of(left).transposed(),
                          matrix_of(right),
                          output(launch),
                          columns};
    multiply(product.adding_to_c(accumulate));
  };
}

}  // namespace

KernelTable linear_kernels() {
  static constexpr KernelType kKernels[] = {
      {"linear", linear},
      {"linear_grad_input", linear_grad_input},
      {"linear_grad_weight", linear_grad_weight},
  };
  return kKernels;
}

}  // namespace sortie::cpu
