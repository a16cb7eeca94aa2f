// What both sides of the Plan know about an optimizer.
#pragma once

#include "sortie/job.pb.h"

namespace sortie {

// lazy_adamw differs only on sparse parameters.
inline bool is_adamw(const Optimizer& optimizer) {
  return optimizer.name() == "adamw" || optimizer.name() == "lazy_adamw";
}

// Whether a step without a gradient at most scales a row, and leaves its state alone. Such steps
// can be made up for later, all at once.
inline bool can_skip_rows(const Optimizer& optimizer, double weight_decay) {
  if (optimizer.name() == "sgd") return optimizer.momentum() == 0;
  if (optimizer.name() == "adagrad") return weight_decay == 0;
  return optimizer.name() == "lazy_adamw";
}

}  // namespace sortie
