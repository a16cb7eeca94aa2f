#pragma once

#include <string>
#include <vector>

#include "cli/command_line.h"
#include "launch/launcher.h"

namespace sortie {

// Writes a job for the folder, prompts and flags of `sortie generate`, and runs it.
void generate(const Invocation& asked, std::vector<std::string> carrier_flags,
              const Operators& operators, Launcher launcher);

}  // namespace sortie
