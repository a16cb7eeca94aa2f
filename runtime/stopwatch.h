#pragma once

#include <chrono>
#include <cstddef>
#include <optional>

namespace sortie {

// Tells when a device that works on its own came to numbered marks in its work.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;

  // Follows all work enqueued so far, and replaces any earlier mark of that number.
  virtual void mark(size_t number) = 0;
  // The time between two marks. Absent until the device has passed the later one. Never blocks.
  virtual std::optional<std::chrono::nanoseconds> between(size_t earlier, size_t later) const = 0;
};

}  // namespace sortie
