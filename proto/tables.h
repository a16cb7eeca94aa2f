// Who exchanges what with the remote updater's tables, for both sides of the Plan.
#pragma once

#include <cstdint>
#include <optional>

#include "base/mesh.h"
#include "sortie/plan.pb.h"

namespace sortie {

// The index of the table that `rank` has, if any.
std::optional<int> table_on_rank(const plan::Plan& plan, int rank);

// Whether a rank of the mesh computes with a part of a dense parameter.
bool pulls(const plan::Plan& plan, const Coordinates& at, const plan::Tables::Part& part);
// Whether its gradient counts. Along mp, a replicated parameter's is the same on all ranks.
bool pushes(const plan::Plan& plan, const Coordinates& at, const plan::Tables::Part& part);

// The sparse parameter whose rows the instruction looks up, if it does.
std::optional<int> looked_up(const plan::Graph& graph, const plan::Instruction& instruction);

int64_t dense_elements(const plan::Tables::Table& table);

// The most distinct rows of a sparse parameter that a rank of the stage looks up in a round.
int64_t looked_up_rows(const plan::Plan& plan, int param, int stage);

// In host memory.
struct ServedBytes {
  int64_t saved = 0;    // weights, optimizer state and averages
  int64_t working = 0;  // the summed gradients, and what is on its way in and out
};
ServedBytes served_bytes(const plan::Plan& plan, const plan::Tables::Table& table);

}  // namespace sortie
