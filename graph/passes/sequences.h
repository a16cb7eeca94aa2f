// A sequence is a value whose axis 1 is cut to the longest row of each micro-batch. No result may
// depend on that cut, so what lies past a row's length must reach nothing.
#pragma once

#include <vector>

#include "sortie/job.pb.h"

namespace sortie {

// The columns of the data: the declared inputs, then those that only their `lengths` name.
std::vector<Input> inputs_of(const Program& program);

}  // namespace sortie
