// The end of a training job: rank 0 asks the holders of the weights for one bounded piece after
// another, so no process ever has more of them than its own and a few MiB.
#pragma once

#include <vector>

#include "carrier/state/weight_parts.h"

namespace sortie {

namespace plan {
class Plan;
}
class Control;
class Reporter;

// Control::finish, during which rank 0's `reporter` saves the model. Each of the job's `ranks`
// calls it with its own `parts`. Throws like Control::finish.
void finish_with_weights(Control& control, const plan::Plan& plan, int rank, int ranks,
                         const std::vector<WeightPart>& parts, Reporter* reporter);

}  // namespace sortie
