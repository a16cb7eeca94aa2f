// A sequence is a value whose axis 1 is cut to the longest row of each micro-batch. No result may
// depend on that cut, so what lies past a row's length must reach nothing.
#pragma once

#include <vector>

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"
#include "sortie/job.pb.h"

namespace sortie {

// The columns of the data: the declared inputs, then those that only their `lengths` name.
std::vector<Input> inputs_of(const Program& program);

// Marks the inputs that have lengths, and all that follows from them position by position. Refuses
// an op that would see the cut, and hides the padding from losses and, with `fetches`, from those.
void trace_sequences(ir::Program& program, const Program& given, bool fetches,
                     const SourceMap& map);

}  // namespace sortie
