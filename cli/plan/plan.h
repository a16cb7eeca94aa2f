#pragma once

#include <string>

#include "cli/job_flags.h"
#include "cli/launcher.h"
#include "cli/plan/plan_options.h"

namespace sortie {

// What `sortie plan` prints. A flag that is part of a layout fixes that part. Throws InputError,
// and RunError if a run to measure costs fails.
std::string plan_job(const JobSource& source, const FlagValues& flags, const PlanOptions& options,
                     const Operators& operators, Launcher launcher);

}  // namespace sortie
