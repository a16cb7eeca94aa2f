#pragma once

#include <functional>

#include "launch/request.h"
#include "launch/signal_watch.h"

namespace sortie {

class OutputRelay;

// Calls `attempt`, and after each failed run calls it again to resume, at most `most` more times.
// Bad input and signals end it at once, as does a failure once weights have passed the `relay`,
// which may be null.
void run_with_restarts(RunRequest request, int most, SignalWatch& signals, const OutputRelay* relay,
                       const std::function<void(const RunRequest&)>& attempt);

}  // namespace sortie
