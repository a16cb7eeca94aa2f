// Compares the output folder of a run on a mesh with that of a run on one rank.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/io/safetensors.h"
#include "tools/report/metrics.h"

namespace sortie {

// These describe the first difference beyond `tolerance`, if there is one.

std::optional<std::string> compare_metrics(const std::vector<StepRecord>& mesh,
                                           const std::vector<StepRecord>& single, double tolerance);

// Integers must be equal. A float may differ by `tolerance` of its own size plus its tensor's
// typical size, and all may differ freely while the root mean square of that is within `drift`.
std::optional<std::string> compare_tensor(const SafetensorsReader& mesh,
                                          const SafetensorsReader& single, const std::string& name,
                                          double tolerance, double drift = 0);

}  // namespace sortie
