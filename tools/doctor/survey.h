#pragma once

#include <string>
#include <vector>

#include "runtime/cuda/gpu.h"

namespace sortie::doctor {

struct Section {
  std::string title;
  std::vector<std::string> lines;
};

// Versions, the CPU, the GPUs and the network interfaces. Contacts nothing.
std::vector<Section> survey_host(const GpuSurvey& gpus);

}  // namespace sortie::doctor
