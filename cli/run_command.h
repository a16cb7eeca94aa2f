#pragma once

#include <memory>
#include <string>
#include <vector>

#include "carrier/folder/fresh_folder.h"
#include "cli/command_line.h"
#include "launch/launcher.h"

namespace sortie {

// `sortie run`: checks the job, and then starts its ranks with `launcher`, or on its hosts.
void run_job_command(Invocation asked, const Operators& operators, Launcher launcher);

// The job that `asked` names, for `run`, `carrier` or `check`.
PreparedJob prepare_invocation(JobSource source, const Invocation& asked,
                               const Operators& operators);

// Throws InputError for all that `run` refuses before it starts ranks.
void check_launch(const Invocation& asked, const PreparedJob& prepared, const Operators& operators);
// The same for `check`, which leaves out this host if the job is evidently meant for others.
void check_without_launch(const Invocation& asked, const PreparedJob& prepared,
                          const Operators& operators);

// Gives a training run that names no folder a fresh one, and says so. Null if it needs none.
std::unique_ptr<FreshFolder> give_folder(Invocation& asked, const PreparedJob& prepared);

// For the other commands that start or are ranks. Throws InputError.
void refuse_flags_of_run(const Invocation& asked);

// What passes the level of logging on to a carrier.
std::vector<std::string> logging_flags(const Invocation& asked);

}  // namespace sortie
