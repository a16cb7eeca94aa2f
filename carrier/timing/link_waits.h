#pragma once

#include <cstdint>
#include <vector>

#include "carrier/timing/job_step.h"

namespace sortie {

// A firing that stood ready, until something came from another stage.
struct LinkWait {
  int edge = 0;
  bool credit = false;      // it waited for a free slot, not for data
  int64_t nanoseconds = 0;  // since the end of the firing on the other stage
  int64_t idle = 0;         // the part of that in which its rank had nothing to do
  bool critical = false;    // without it, the step would have ended sooner
};

// `stages` has the step of each rank of one pipeline.
std::vector<LinkWait> find_link_waits(const plan::Graph& graph,
                                      const std::vector<const RankStep*>& stages);

}  // namespace sortie
