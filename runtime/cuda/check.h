#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "sortie/errors.h"

namespace sortie::cuda {

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw RunError(std::string(call) + " failed: " + cudaGetErrorString(status) + ".");
}

}  // namespace sortie::cuda
