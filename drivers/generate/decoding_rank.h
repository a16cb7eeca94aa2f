#pragma once

#include <functional>
#include <string>

#include "carrier/session/carrier.h"
#include "carrier/session/engine.h"

namespace sortie {

struct DecodingWork {
  // Once the weights are loaded. A round of graph 0 lasts until its prompts run out.
  std::function<void(Engine&, Control&)> work;
  // These two are for rank 0: see Control.
  std::function<void(const std::string&)> on_result;
  std::function<void()> conclude;
};

// Runs one rank of a job that generates, which has no steps and no output folder. Throws as
// run_rank() does.
void run_decoding_rank(const PreparedJob& prepared, const CarrierSetup& setup,
                       const DecodingWork& work);

}  // namespace sortie
