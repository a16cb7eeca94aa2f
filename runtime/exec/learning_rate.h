#pragma once

#include <cstdint>

namespace sortie {

class Optimizer;

// Rises in a line to `lr` at step `warmup_steps`, then decays to `min_lr` at step `decay_steps`.
// Steps count from 1.
double learning_rate(const Optimizer& optimizer, int64_t step);

}  // namespace sortie
