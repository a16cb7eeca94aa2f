// Each of these finds a ring in the Plan, or adds it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/mesh.h"
#include "graph/ir/placement.h"
#include "sortie/plan.pb.h"

namespace sortie {

int link_ring(plan::Plan& plan, int from_stage, int to_stage);

// Of the groups along `axes` in all of `stages`; none if a rank would be alone in it. With a
// `purpose`, it is a ring apart from the group's usual one.
std::optional<int> group_ring(plan::Plan& plan, Axes axes, const std::vector<int>& stages,
                              const std::string& purpose = "");
std::optional<int> world_ring(plan::Plan& plan);

// The START of a move that is a collective, and its DONE.
plan::Instruction start_of(ir::Move::Kind kind, int ring, int input, int output);
plan::Instruction done_of(plan::Instruction start);

}  // namespace sortie
