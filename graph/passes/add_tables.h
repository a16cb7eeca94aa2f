// The remote updater's part of the Plan.
#pragma once

#include "graph/ir/source_map.h"
#include "sortie/plan.pb.h"

namespace sortie {

// The dedicated servers that a job has beside its mesh, by its fields alone.
int servers_of(const Job& job);

// Checks the updater's fields. If they ask for tables, marks the Plan so, before its graphs are
// derived. A job without an optimizer updates nothing, and has none.
void declare_tables(plan::Plan& plan, const Job& job, const SourceMap& map);

// Once the parameters are laid out: shares them out among the tables, and has each stage push its
// gradients and pull its values.
void add_tables(plan::Plan& plan, const SourceMap& map);

}  // namespace sortie
