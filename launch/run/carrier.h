#pragma once

#include "launch/farewell.h"
#include "launch/request.h"
#include "runtime/device.h"
#include "sortie/operator.h"

namespace sortie {

// Finds this process's place in the job, and runs that rank.
void run_as_carrier(RunRequest request, const Operators& operators, Farewell& farewell,
                    const HostMemoryObserver& on_host_memory = {});

}  // namespace sortie
