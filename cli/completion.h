#pragma once

#include <span>
#include <string>

#include "cli/command.h"

namespace sortie {

// Makes a shell complete the commands, their flags and the flags' values. Throws InputError for a
// shell that it does not know.
std::string completion_script(const std::string& shell, const std::string& program,
                              std::span<const Command> commands);

}  // namespace sortie
