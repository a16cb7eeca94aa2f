// The command `sortie simulate`.
#pragma once

#include <optional>
#include <string>

#include "launch/job_flags.h"
#include "sortie/operator.h"

namespace sortie {

struct Simulation {
  std::string job;  // may be empty
  FlagValues flags;
  std::optional<std::string> costs;
  std::string format;
};

// What to print. Throws InputError.
std::string simulate_schedule(const Simulation& asked, const Operators& operators);

}  // namespace sortie
