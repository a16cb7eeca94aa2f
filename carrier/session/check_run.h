// The one way from a job to its ranks, which `check`, `run`, `carrier` and the APIs all take.
#pragma once

#include "carrier/job/prepare.h"
#include "sortie/sortie.h"

namespace sortie {

// prepare_job(), but a run that resumes from `options.out` does without the job's first weights, if
// they can no longer be read.
PreparedJob prepare_run(JobSource source, const CarrierOptions& options,
                        const Operators& operators);

// Throws InputError for all that a rank would refuse on any host. Changes nothing.
void check_run(const PreparedJob& prepared, const CarrierOptions& options,
               const Operators& operators);

}  // namespace sortie
