#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace sortie::emulator {

// The end of a stream's `tick`-th operation.
struct Point {
  size_t stream = 0;
  uint32_t tick = 0;
};

// A vector clock: how much of each stream is certain to have finished, whatever the schedule.
class Clock {
 public:
  bool covers(Point point) const {
    return point.stream < ticks_.size() && point.tick <= ticks_[point.stream];
  }

  void include(Point point) {
    if (ticks_.size() <= point.stream) ticks_.resize(point.stream + 1);
    ticks_[point.stream] = std::max(ticks_[point.stream], point.tick);
  }

  void include(const Clock& other) {
    if (ticks_.size() < other.ticks_.size()) ticks_.resize(other.ticks_.size());
    for (size_t i = 0; i < other.ticks_.size(); ++i) {
      ticks_[i] = std::max(ticks_[i], other.ticks_[i]);
    }
  }

 private:
  std::vector<uint32_t> ticks_;
};

}  // namespace sortie::emulator
