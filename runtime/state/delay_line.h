// The memory of the job's edges with a delay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace sortie {

namespace plan {
class DelayLine;
class Plan;
}  // namespace plan

// Host memory with a place for the step that runs, and one for each that is yet to be delivered. So
// a step that runs twice delivers the same twice. Copies to and from it are only enqueued.
class DelayLine {
 public:
  // A whole tensor of one step, or one token's.
  struct Entry {
    int64_t& rows;
    std::byte* data;
  };

  // Of the whole tensor, if it has no rows.
  static int64_t row_bytes(const plan::DelayLine& line);
  // What each rank of the line's stage needs.
  static int64_t bytes_of(const plan::Plan& plan, const plan::DelayLine& line);

  DelayLine(const plan::Plan& plan, const plan::DelayLine& line, Device& device);

  Entry at(int64_t step, int token) const;
  // All that it holds, as a checkpoint's kind of number.
  std::span<float> words() const;

 private:
  int64_t places_;
  int64_t entries_;  // of a place
  int64_t entry_bytes_;
  DeviceMemory memory_;
};

// All of the Plan's, with null for those of other stages.
std::vector<std::shared_ptr<DelayLine>> make_delay_lines(const plan::Plan& plan, int stage,
                                                         Device& device);

}  // namespace sortie
