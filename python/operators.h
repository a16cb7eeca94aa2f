#pragma once

#include "python/host_blocks.h"
#include "sortie/operator.h"

namespace sortie::python {

// Operators that call a sortie._tasks.Tasks. They take the GIL for each call, and must not outlive
// `tasks` or `blocks`. Needs the GIL.
Operators operators_of(nb::handle tasks, const HostBlocks& blocks);

}  // namespace sortie::python
