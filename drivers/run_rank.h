// The one way from a job to its ranks, which `check`, `run`, `carrier` and the APIs all take.
#pragma once

#include "carrier/session/setup.h"

namespace sortie {

// prepare_job(), but a run that resumes from `options.out` does without the job's first weights, if
// they can no longer be read.
PreparedJob prepare_run(JobSource source, const CarrierOptions& options,
                        const Operators& operators);

// Throws InputError for all that a rank would refuse on any host. Changes nothing.
void check_run(const PreparedJob& prepared, const CarrierOptions& options,
               const Operators& operators);

// Throws InputError unless the job has weights to write to a stream.
void check_streamable(const PreparedJob& prepared);

// Runs one rank to the end of the job. Throws InputError, or RunError whose text names the rank
// that failed first (a PeerFailure if that is another).
void run_rank(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators);

}  // namespace sortie
