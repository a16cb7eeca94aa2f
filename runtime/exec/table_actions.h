#pragma once

#include "runtime/exec/action.h"

namespace sortie {

// For an instruction that involves the remote updater's tables. Empty for any other.
Action table_action(const ActionSite& site);

}  // namespace sortie
