#pragma once

#include <cstdint>

namespace sortie {

// A running average of the weights, as in torch.optim.swa_utils. Until `start` it equals them.
struct Averaging {
  int64_t start = 1;
  double decay = -1;  // negative: all steps from `start` on count alike

  // How far the average moves towards the weights that `step` leaves.
  constexpr double share_of(int64_t step) const {
    if (step <= start) return 1;
    return decay < 0 ? 1 / static_cast<double>(step - start + 1) : 1 - decay;
  }
};

}  // namespace sortie
