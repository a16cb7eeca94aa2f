#pragma once

#include "cli/launcher.h"
#include "sortie/operator.h"

namespace sortie {

// sortie::main, with `launcher` to start the ranks of `run` and `verify`.
int run_command_line(int argc, char** argv, const Operators& operators, Launcher launcher);

}  // namespace sortie
