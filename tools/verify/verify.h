#pragma once

#include <string>

#include "launch/launcher.h"
#include "sortie/operator.h"

namespace sortie {

Flags verify_flags();

// Runs the job on its mesh and on one rank. Returns a line that says what matched. Throws RunError
// that names the first difference.
std::string verify_job(RunRequest request, const Operators& operators, const Launcher& launcher);

}  // namespace sortie
