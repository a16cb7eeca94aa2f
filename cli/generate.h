#pragma once

#include "cli/command_line.h"
#include "launch/launcher.h"

namespace sortie {

Flags generate_flags();

// Writes a job for the folder, prompts and flags of `sortie generate`, and runs it.
void generate(const RunRequest& request, const CommandLine& line, const Operators& operators,
              const Launcher& launcher);

}  // namespace sortie
