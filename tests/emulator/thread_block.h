// Runs a kernel's threads on the host: one block at a time, and each thread as a fiber.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>

#include "tests/emulator/emulator.h"

// Kernels run under the emulator's lock, so one of each is enough.
inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace sortie::emulator {

inline constexpr int kLanes = 32;

// Enqueues `operation`, with its body run once for each thread of the grid. A failure waits for
// cudaGetLastError.
void launch_grid(dim3 grid, dim3 block, cudaStream_t stream, Operation operation);

// Runs it now. The seed says whether blocks and threads go forwards or backwards.
void run_grid(const std::string& name, dim3 grid, dim3 block, const std::function<void()>& thread);

// The rest is for the thread that is running.

int lane();
void sync_block(int line);

enum class WarpCall { kSync, kShuffle, kBallot };

// Waits for the lanes of `mask`. A shuffle gives the value of lane `source`, or all ones if that
// lane takes no part; a ballot gives a bit for each lane whose value is not 0.
uint64_t meet_warp(WarpCall call, unsigned mask, uint64_t value = 0, int source = 0);

// Each reports, and ends the kernel.
[[noreturn]] void fail_bounds(int64_t first, int64_t count, int64_t size);
[[noreturn]] void fail_alignment(size_t alignment);

}  // namespace sortie::emulator
