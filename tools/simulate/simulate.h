// The command `sortie simulate`.
#pragma once

#include <string>

#include "launch/request.h"
#include "sortie/operator.h"

namespace sortie {

Flags simulate_flags();

// What to print. The request need not name a job. Throws InputError.
std::string simulate_schedule(RunRequest request, const Operators& operators);

}  // namespace sortie
