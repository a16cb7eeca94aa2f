// Where a table's numbers lie in the whole parameters. Checkpoints and saved models know only that,
// so they are the same for any updater and any number of servers.
#pragma once

#include <vector>

#include "carrier/state/holdings.h"
#include "carrier/state/weight_parts.h"

namespace sortie {

namespace plan {
class Plan;
}
class TableStore;

std::vector<Holding> table_holdings(const plan::Plan& plan, const TableStore& store);
std::vector<WeightPart> table_weight_parts(const plan::Plan& plan, const TableStore& store);

}  // namespace sortie
