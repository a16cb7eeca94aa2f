#pragma once

#include "launch/invocation.h"

namespace sortie {

// Throws InputError.
Invocation parse_command_line(int argc, const char* const* argv);

}  // namespace sortie
