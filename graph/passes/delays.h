// The job's edges with a delay. Each is cut in two, so that a step's graph has no cycle: a `hold`
// node puts the producer's tensors into delay lines, and a `deliver` node sends older ones on.
#pragma once

#include <functional>

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"

namespace sortie {

namespace plan {
class Plan;
}  // namespace plan
class GraphWriter;

// Gives the delivered values their types, even on a cycle. `infer` types an op's outputs, or throws
// InputError.
void type_delayed_values(ir::Program& program, const std::function<void(ir::Op&)>& infer,
                         const SourceMap& map);

// For derive_graph, in this order: before the forward nodes, after them, and once all edges exist.
void add_deliveries(plan::Plan& plan, const ir::Program& program, GraphWriter& writer);
void add_holds(plan::Plan& plan, const ir::Program& program, GraphWriter& writer);
void size_delayed_edges(const ir::Program& program, GraphWriter& writer);

}  // namespace sortie
