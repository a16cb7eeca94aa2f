// The passes that write the Plan and complete it, in the order in which graph/builder.cc runs them.
#pragma once

#include <vector>

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"
#include "graph/passes/settings.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Arena offsets and parameter offsets are multiples of this, as cuBLAS likes them.
inline constexpr int64_t kAlignment = 256;

// Writes all that does not depend on a graph: settings, tasks, parameters, losses and fetches.
void declare_program(plan::Plan& plan, const ir::Program& program, const Settings& settings);

// Appends a graph with each stage's nodes by role, and the edges between them. An edge's buffer is
// 0 unless the job sizes it; for each that it does size, returns the job's edge.
std::vector<const ir::Link*> derive_graph(plan::Plan& plan, const ir::Program& program,
                                          const ir::Nodes& nodes, bool training,
                                          const SourceMap& map);

// Gives the last graph its global order and its buffers. Refuses the job's own buffers if no order
// suits them.
void order_graph(plan::Plan& plan, const std::vector<const ir::Link*>& links,
                 const Settings& settings, const SourceMap& map);

// Gives every storage of the last graph its size, its slots and its place in the arena.
void plan_memory(plan::Plan& plan);

// Notes which stages hold each parameter, and whether it is trained.
void find_holders(plan::Plan& plan);

// Lays out each stage's parameters, but for those that go by rows, and has their gradients reduced
// in buckets.
void lay_out_parameters(plan::Plan& plan);

// Writes the end of a step with the local updater.
void write_update(plan::Plan& plan);

// Says how early each W may run to fill a bubble.
void open_windows(plan::Plan& plan);

// Notes the bytes that each ring carries.
void size_rings(plan::Plan& plan);

}  // namespace sortie
