#pragma once

#include "drivers/train/run.h"

namespace sortie {

// The Role of a rank beside the mesh, which has a table and nothing else.
std::optional<std::string> serve_tables(const Run& run);

}  // namespace sortie
