#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "carrier/checkpoint/site.h"
#include "carrier/job/prepare.h"

namespace sortie {

// When time brings a checkpoint, and how many are kept.
struct CheckpointPolicy {
  using Minutes = std::chrono::duration<double, std::ratio<60>>;

  explicit CheckpointPolicy(const Checkpoint& settings);

  // For a keeper, whose disk is to take `model_bytes` too. The checkpoints that a job asks for must
  // fit, or it throws InputError. The usual ones give way to the model. Returns a warning, or
  // nothing.
  std::string fit_to_disk(const PreparedJob& prepared, const Site& site, int64_t model_bytes,
                          bool resuming);

  Minutes interval;  // zero: never
  int keep;
};

}  // namespace sortie
