#pragma once

#include "drivers/train/run.h"

namespace sortie {

// The Role of a rank of the mesh: the steps, with their validation and checkpoints.
std::optional<std::string> run_steps(const Run& run);

}  // namespace sortie
