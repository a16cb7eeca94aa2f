#pragma once

#include <string>

#include "launch/job_flags.h"
#include "launch/launcher.h"
#include "launch/plan_options.h"

namespace sortie {

// What `sortie plan` prints. A flag that is part of a layout fixes that part. Throws InputError,
// and RunError if a run to measure costs fails.
std::string plan_job(const JobSource& source, const FlagValues& flags, const PlanOptions& options,
                     const Operators& operators, Launcher launcher);

}  // namespace sortie
