// A job that goes step by step, whether it trains or only runs forward.
#pragma once

#include <optional>
#include <string>

#include "carrier/session/session.h"
#include "drivers/train/checkpoints.h"
#include "drivers/train/reporter.h"

namespace sortie {

// A rank that is connected and loaded.
struct Run {
  const PreparedJob& prepared;
  Session& session;
  Engine& engine;
  Checkpoints& checkpoints;
  Reporter* reporter;  // only on rank 0
  RunPosition start;
};

// Takes a rank through the job's remaining steps. If a request to stop ends them early, it returns
// what to tell people.
using Role = std::optional<std::string> (*)(const Run& run);

// Claims the output folder, resumes or loads, plays the `role`, and saves the result. Throws like
// Session::run(), or Stopped.
void run_stepwise(const PreparedJob& prepared, const CarrierSetup& setup,
                  const Operators& operators, Role role);

}  // namespace sortie
