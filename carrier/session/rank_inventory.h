#pragma once

#include "runtime/exec/rank_state.h"
#include "runtime/state/inventory.h"
#include "runtime/tables/table_store.h"

namespace sortie {

// What a rank of the mesh holds, without what the remote updater's tables own.
void list_state(const RankState& rank, Inventory& inventory);
// What one of those tables holds.
void list_state(const plan::Plan& plan, const TableStore& store, Inventory& inventory);

}  // namespace sortie
