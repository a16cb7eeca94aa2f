#pragma once

#include <stdexcept>

#include "sortie/plan.pb.h"

namespace sortie {

// The builder made a Plan that is unsafe to run: a bug in Sortie, not in the job.
class PlanError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Proves that transfers and collectives pair up, that every rank progresses, and that no buffer is
// reused early. It reads only the Plan, and shares no logic with the passes. Throws PlanError.
// With `opaque_kernels`, as in a chain, there is no schema to hold the kernels to.
void verify_plan(const plan::Plan& plan, bool opaque_kernels = false);

}  // namespace sortie
