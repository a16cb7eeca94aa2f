#pragma once

#include <cstdint>

namespace sortie {

// An in-order queue of work: a device's compute, or a ring's transfers. Marks count from 1.
class Stream {
 public:
  virtual ~Stream() = default;

  // Whether all work up to `mark` has finished. Never blocks.
  virtual bool reached(uint64_t mark) const = 0;
};

// A point in a stream. The default one has always happened.
struct Event {
  const Stream* stream = nullptr;
  uint64_t mark = 0;

  bool done() const { return stream == nullptr || stream->reached(mark); }
};

}  // namespace sortie
