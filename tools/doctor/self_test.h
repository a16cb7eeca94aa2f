// Each test returns a line for every fault that it found, and throws only if it cannot start.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/cuda/gpu.h"
#include "tools/doctor/samples.h"

namespace sortie::doctor {

using Faults = std::vector<std::string>;

// Compares the device with one CPU thread: in fp32 on all samples, and else on those that multiply.
Faults test_kernels(Device& device, Precision precision, std::span<const Sample> samples);

// These are called on the thread of member 0 or 1.
struct RingMaker {
  std::function<std::unique_ptr<Device>(int member)> device;
  std::function<std::unique_ptr<RingLibrary>(const RingContext&, int member)> library;
};

// Runs a transfer and every collective between two threads.
Faults test_rings(const RingMaker& make);

}  // namespace sortie::doctor
