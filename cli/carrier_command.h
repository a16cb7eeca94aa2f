#pragma once

#include "cli/command_line.h"
#include "launch/farewell.h"
#include "runtime/device.h"
#include "sortie/operator.h"

namespace sortie {

// `sortie carrier`: finds this process's place in the job, and runs that rank.
void run_carrier_command(Invocation asked, const Operators& operators, Farewell& farewell,
                         const HostMemoryObserver& on_host_memory);

}  // namespace sortie
