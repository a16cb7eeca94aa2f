// The passes over a program, in the order in which graph/builder.cc runs them. Each reports what is
// wrong with the job as an InputError.
#pragma once

#include <vector>

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"
#include "graph/ops/op.h"
#include "graph/passes/settings.h"

namespace sortie {

class Program;

// Checks each declaration, and resolves names to values.
ir::Program read_program(const Program& program, const OpRegistry& registry, const SourceMap& map);

// Applies the optimizer's weight decay and groups to the parameters.
void apply_groups(ir::Program& program, const Optimizer& optimizer, const SourceMap& map);

// Orders the tasks, and the ops within each, so that producers come first.
void sort_tasks(ir::Program& program, const SourceMap& map);

// Gives every value its type, and every parameter without an `init` the usual one.
void infer_types(ir::Program& program, const SourceMap& map);

// Finds the weighted means that the objectives add up, and removes the ops that combine them.
void resolve_losses(ir::Program& program, const SourceMap& map);

// Finds how often each task fires, and chooses the micro-batch count if the job did not.
void derive_rates(ir::Program& program, Settings& settings, const SourceMap& map);

// Gives each task a virtual stage, and so a stage and a chunk, and reorders the tasks by chunk.
void place_tasks(ir::Program& program, const Settings& settings, const SourceMap& map);

// Rewrites each op as kernels and collectives over mp. Dropout is on only when `training`.
void split_over_mp(ir::Program& program, const Settings& settings, bool training,
                   const SourceMap& map);

// The forward nodes, producers first. Neighbouring compute tasks of a chunk share one.
std::vector<ir::Node> group_tasks(const ir::Program& program);

// The backward nodes, producers first.
std::vector<ir::Node> differentiate(ir::Program& program, const std::vector<ir::Node>& forward,
                                    const Settings& settings, const SourceMap& map);

// Has backward run each task's forward again, as far as its gradients need that. Of the forward
// pass, only the tasks' inputs and what users' operators made are then kept.
void recompute(ir::Program& program, std::vector<ir::Node>& backward);

// Moves all that feeds only parameters' gradients to each node's W. Collectives stay in I.
void split_backward(const ir::Program& program, std::vector<ir::Node>& backward);

// With several losses, each is divided by its count before backward mixes their gradients. Gives a
// node that counts for each stage whose backward needs that.
std::vector<ir::Node> count_ahead(ir::Program& program, const std::vector<ir::Node>& backward,
                                  const SourceMap& map);

// For errors: `task "head", op "linear"`.
std::string describe(const ir::Program& program, const ir::Op& op);

}  // namespace sortie
