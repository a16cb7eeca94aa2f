#pragma once

#include "cli/command_line.h"
#include "launch/launcher.h"
#include "runtime/device.h"
#include "sortie/operator.h"

namespace sortie {

// sortie::main, with `launcher` to start the ranks of `run` and `verify`.
int run_command_line(int argc, char** argv, const Operators& operators, Launcher launcher,
                     const HostMemoryObserver& on_host_memory = {});

}  // namespace sortie
