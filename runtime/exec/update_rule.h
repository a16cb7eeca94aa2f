#pragma once

#include <functional>
#include <optional>

#include "base/average.h"
#include "runtime/device.h"

namespace sortie {

class Optimizer;

// The rule and its settings, without memory or segments.
Update update_rule_of(const Optimizer& optimizer);

std::optional<Averaging> averaging_of(const Optimizer& optimizer);

// Enqueues one step of the running average of `elements` weights. Both are in device memory.
using Averager = std::function<void(int64_t step)>;
Averager make_averager(Device& device, const Averaging& averaging, float* weights, float* average,
                       int64_t elements);

}  // namespace sortie
