// What a checkpoint keeps of the job's edges with a delay: the bytes of their lines.
#pragma once

#include <string>
#include <vector>

#include "carrier/state/holdings.h"

namespace sortie {

namespace checkpoint {
class Manifest;
}
namespace plan {
class Plan;
}

void record_delay_lines(const plan::Plan& plan, checkpoint::Manifest& manifest);
// Why lines that were saved cannot fill those of now; empty if they can.
std::string difference_in_delay_lines(const checkpoint::Manifest& saved,
                                      const checkpoint::Manifest& now);

// With `owned_only`, ranks that have the same line leave it to the first of them.
void add_delay_holdings(const RankState& rank, bool owned_only, std::vector<Holding>& holdings);

}  // namespace sortie
