#pragma once

#include <optional>
#include <string>

#include "carrier/checkpoint/checkpoints.h"
#include "carrier/output/reporter.h"
#include "carrier/session/engine.h"

namespace sortie {

// Runs the job's remaining steps on one rank, with their validation and checkpoints. Only rank 0
// has a reporter. If a request to stop ends them early, it returns what to tell people.
std::optional<std::string> run_steps(const PreparedJob& prepared, Engine& engine, Control& control,
                                     Checkpoints& checkpoints, Reporter* reporter);

// Each rank's end after a request to stop. Returns what to tell the user.
std::string save_and_stop(Checkpoints& checkpoints, const RunPosition& done);

}  // namespace sortie
