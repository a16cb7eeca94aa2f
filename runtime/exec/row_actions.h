// Instructions on the tables that the local updater trains by rows. Those lie in host memory, so
// with a GPU only the ids and their rows travel.
#pragma once

#include "runtime/exec/action.h"

namespace sortie {

// For a kernel that is `by_rows`.
Action row_kernel_action(const ActionSite& site);
Action exchange_rows_action(const ActionSite& site);

}  // namespace sortie
