#pragma once

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"

namespace sortie {

// Refuses an op that would get rows in one input, and none in another because an amplifier skipped
// that firing. The rates must have been checked. Throws InputError.
void check_skipped_rows(const ir::Program& program, const SourceMap& map);

}  // namespace sortie
