// The passes for `sparse` parameters. They follow find_holders, and precede lay_out_parameters.
#pragma once

#include "graph/ir/source_map.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Marks the job's sparse parameters that only lookups read, and notes why the others are dense.
void mark_sparse_tables(plan::Plan& plan, const Program& program, const SourceMap& map);

// Has the marked ones go by rows where that gives the dense result. With the local updater, their
// copies then exchange rows before each update.
void plan_row_tables(plan::Plan& plan);

}  // namespace sortie
