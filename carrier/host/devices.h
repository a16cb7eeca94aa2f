// Which rank computes on what. Every rank makes the same choice from the same facts.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/cuda/gpu.h"
#include "sortie/messages.pb.h"
#include "sortie/plan.pb.h"

namespace sortie {

// What one process can use.
struct Hardware {
  std::vector<Gpu> gpus;
  wire::Hardware facts;  // for the other ranks
};

// Call before starting threads: it sets variables that CUDA and NCCL read. A launcher has no rank.
Hardware survey_hardware(const Job& job, std::optional<int> rank);

struct DeviceChoice {
  std::vector<std::optional<int>> gpus;  // by rank: a place in its Hardware::gpus, or the CPU
  std::string reason;                    // why `auto` took the CPU
};

// Throws InputError, with the numbers, if the job asks for what the ranks lack.
DeviceChoice choose_devices(const Job& job, const plan::Plan& plan,
                            std::span<const wire::Hardware> ranks);

Precision precision_of(const Job& job);
// Whether the CPU cannot stand in.
bool needs_gpus(const Job& job);

// Throws InputError unless a rank of `stage` fits in the `available` bytes of `device`.
void check_fit(const plan::Plan& plan, int stage, const std::string& device, int64_t available);

// Finds what choose_devices and check_fit would, if all ranks ran where this process does.
void check_local_gpus(const Job& job, const plan::Plan& plan);
// The same, if the job needs GPUs. Starting the driver takes time, so under `auto` a launcher
// leaves it to the ranks.
void check_local_devices(const Job& job, const plan::Plan& plan);

}  // namespace sortie
