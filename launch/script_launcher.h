#pragma once

#include <string_view>

#include "launch/invocation.h"

namespace sortie {

bool is_script(std::string_view word);

// `run` for a Python script: starts the interpreter once per rank, and supervises them. Throws as
// Supervisor::wait() does.
void run_script_command(const Invocation& asked);

}  // namespace sortie
