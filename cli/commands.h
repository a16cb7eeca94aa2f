#pragma once

#include "launch/launcher.h"
#include "sortie/operator.h"

namespace sortie {

// sortie::main, with `launcher` to start ranks on this host.
int run_command_line(int argc, char** argv, const Operators& operators, const Launcher& launcher);

}  // namespace sortie
