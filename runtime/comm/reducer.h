#pragma once

#include <vector>

#include "runtime/comm/communicator.h"

namespace sortie {

// Sums buckets of a flat gradient buffer over the ranks that share them, while backward goes on.
// It knows no device: it only orders rings and compute.
class Reducer {
 public:
  Reducer(Communicator& communicator, float* gradients)
      : communicator_(communicator), gradients_(gradients) {}

  // Call once the bucket's last writer is enqueued.
  void start(int ring, Range elements) {
    const Tensor bucket{gradients_ + elements.begin, DType::kF32, {elements.size}};
    communicator_.wait_compute(ring);
    communicator_.all_reduce(ring, bucket, bucket);
    if (busy_rings_.empty() || busy_rings_.back() != ring) busy_rings_.push_back(ring);
  }

  // Later compute follows all buckets started so far. See Device::wait for false.
  [[nodiscard]] bool wait() {
    while (!busy_rings_.empty() && communicator_.wait_comm(busy_rings_.back())) {
      busy_rings_.pop_back();
    }
    return busy_rings_.empty();
  }

 private:
  Communicator& communicator_;
  float* gradients_;
  std::vector<int> busy_rings_;
};

}  // namespace sortie
