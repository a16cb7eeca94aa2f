#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "runtime/stopwatch.h"

namespace sortie::cuda {

// Makes all its events at once. `stream` must outlive it.
std::unique_ptr<Stopwatch> make_event_stopwatch(cudaStream_t stream, size_t marks);

}  // namespace sortie::cuda
