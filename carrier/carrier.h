#pragma once

#include <functional>
#include <memory>
#include <string>

#include "carrier/prepare.h"
#include "sortie/sortie.h"

namespace sortie {

class Parameters;
class Ring;

// What the launcher and the tests can set beyond the public options.
struct CarrierSetup {
  CarrierOptions options;
  int listener = -1;    // rank 0: a socket that already listens on the master address
  std::string token;    // the job's secret
  bool quiet = false;   // no progress on standard error
  bool poison = false;  // fill each buffer with NaN as soon as it counts as released
  std::function<std::unique_ptr<Ring>(std::unique_ptr<Ring>)> wrap_ring;
  std::function<void(const Parameters&)> after_last_step;
};

// Runs one rank to the end of the job. Throws InputError, or RunError whose text names the rank
// that failed first (a PeerFailure if that is another).
void run_rank(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators);

}  // namespace sortie
