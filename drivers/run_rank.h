#pragma once

#include "carrier/session/carrier.h"

namespace sortie {

// Runs one rank to the end of the job. Throws InputError, or RunError whose text names the rank
// that failed first (a PeerFailure if that is another).
void run_rank(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators);

}  // namespace sortie
