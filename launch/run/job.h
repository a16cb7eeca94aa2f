// `run` and `check` for a job.
#pragma once

#include <memory>

#include "carrier/folder/fresh_folder.h"
#include "launch/launcher.h"

namespace sortie {

// Checks the job, and then starts its ranks with `launcher`, or on its hosts.
void run_job(RunRequest request, const Operators& operators, const Launcher& launcher);

// `source` is what the request reads as. Throws InputError.
PreparedJob prepare_request(JobSource source, const RunRequest& request,
                            const Operators& operators);

// Throws InputError for all that `run` refuses before it starts ranks.
void check_launch(const RunRequest& request, const PreparedJob& prepared,
                  const Operators& operators);
// The same for `check`, which leaves out this host if the job is evidently meant for others.
void check_without_launch(const RunRequest& request, const PreparedJob& prepared,
                          const Operators& operators);

// Gives a training run that names no folder a fresh one, and says so. Null if it needs none.
std::unique_ptr<FreshFolder> give_folder(RunRequest& request, const PreparedJob& prepared);

}  // namespace sortie
