#pragma once

#include "carrier/engine.h"
#include "carrier/output/reporter.h"

namespace sortie {

// Runs all of a job's steps on one rank, with their validation. Only rank 0 has a reporter.
void run_steps(const PreparedJob& prepared, Engine& engine, Control& control, Reporter* reporter);

}  // namespace sortie
