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
    note_busy(ring);
  }

  // Like start, but each of the ring's `members` gets the sum of only its own equal part.
  void scatter(int ring, Range elements, int members) {
    communicator_.wait_compute(ring);
    communicator_.reduce_scatter(ring, gradients_ + elements.begin, elements.size / members,
                                 DType::kF32);
    note_busy(ring);
  }

  // Later compute follows all buckets started so far. See Device::wait for false.
  [[nodiscard]] bool wait() {
    while (!busy_rings_.empty() && communicator_.wait_comm(busy_rings_.back())) {
      busy_rings_.pop_back();
    }
    return busy_rings_.empty();
  }

 private:
  void note_busy(int ring) {
    if (busy_rings_.empty() || busy_rings_.back() != ring) busy_rings_.push_back(ring);
  }

  Communicator& communicator_;
  float* gradients_;
  std::vector<int> busy_rings_;
};

}  // namespace sortie
