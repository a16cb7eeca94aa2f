#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tools/doctor/samples.h"

namespace sortie::doctor {

// Runs samples on a device, one at a time, in one block of its memory. Both must outlive it.
class Workbench {
 public:
  Workbench(Device& device, std::span<const Sample> samples);

  // Returns the sample's outputs. Throws RunError if it wrote anywhere else in its block.
  std::vector<Array> run(size_t index);

 private:
  struct Placed {
    std::vector<size_t> offsets;  // of the inputs, then the outputs
    std::vector<Tensor> tensors;
    size_t bytes = 0;
    std::function<void()> enqueue;
  };
  static Placed place(const Sample& sample);

  Device& device_;
  std::span<const Sample> samples_;
  DeviceMemory memory_;
  DeviceMemory sent_;
  DeviceMemory received_;
  std::vector<Placed> placed_;
};

// Calls `done` until it returns true. Throws RunError, about `what`, at a deadline.
void await(const std::function<bool()>& done, const char* what);

}  // namespace sortie::doctor
