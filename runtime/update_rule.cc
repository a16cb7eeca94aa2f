#include "runtime/update_rule.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "proto/optimizers.h"

namespace sortie {

Update update_rule_of(const Optimizer& optimizer) {
  return {.rule = is_adamw(optimizer)         ? Update::Rule::kAdamW
                  : optimizer.name() == "sgd" ? Update::Rule::kSgd
                                              : Update::Rule::kAdagrad,
          .momentum = optimizer.momentum(),
          .beta1 = optimizer.beta1(),
          .beta2 = optimizer.beta2(),
          .eps = optimizer.eps()};
}

double gradient_scale(const Optimizer& optimizer, double normalization, double squared_norm) {
  if (!optimizer.has_clip_norm()) return normalization;
  constexpr double kGuard = 1e-6;  // as in clip_grad_norm_
  const double norm = std::sqrt(squared_norm) * normalization;
  return normalization * std::min(1.0, optimizer.clip_norm() / (norm + kGuard));
}

std::optional<Averaging> averaging_of(const Optimizer& optimizer) {
  if (!optimizer.has_average()) return std::nullopt;
  Averaging averaging;
  if (optimizer.average().has_start()) averaging.start = optimizer.average().start();
  if (optimizer.average().has_decay()) averaging.decay = optimizer.average().decay();
  return averaging;
}

Averager make_averager(Device& device, const Averaging& averaging, float* weights, float* average,
                       int64_t elements) {
  const Shape shape{elements};
  const KernelSpec::Operand flat{DType::kF32, Shard(shape, {}, 1, 0)};
  const KernelSpec spec{.type = "average",
                        .attributes = {{"start", averaging.start}, {"decay", averaging.decay}},
                        .inputs = {flat, flat},
                        .outputs = {flat}};
  const std::array operands{Tensor{average, DType::kF32, shape},
                            Tensor{weights, DType::kF32, shape}};
  return [kernel = device.make_kernel(spec), operands] {
    kernel({.inputs = operands, .outputs = std::span(operands).first(1)});
  };
}

}  // namespace sortie
