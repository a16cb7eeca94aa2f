#pragma once

#include <string>
#include <vector>

#include "graph/ir/ir.h"

namespace sortie {

// The inputs and parameters, then the ops by node, or by task while there are no nodes:
//
//   up: F32 [-1, 12] split 1 over mp = linear(shared(x), w)
//
// A placement names only axes with several ranks. Later values of one name get #2, #3 and so on.
std::string ir_to_text(const ir::Program& program, const ir::Nodes& nodes, const Degrees& degrees,
                       const std::vector<ir::Op>& cond = {});

}  // namespace sortie
