#pragma once

#include "cli/command_line.h"

namespace sortie {

void run_export_command(const Invocation& asked);

}  // namespace sortie
