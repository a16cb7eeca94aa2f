#pragma once

#include <string>
#include <vector>

#include "cli/command_line.h"
#include "cli/launcher.h"

namespace sortie {

// `sortie run`: checks the job, and then starts its ranks with `launcher`, or on its hosts.
void run_job_command(const Invocation& asked, const Operators& operators, Launcher launcher);

// For the other commands that start or are ranks. Throws InputError.
void refuse_flags_of_run(const Invocation& asked);

// What passes the level of logging on to a carrier.
std::vector<std::string> logging_flags(const Invocation& asked);

}  // namespace sortie
