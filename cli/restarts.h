#pragma once

#include <functional>

#include "cli/command_line.h"
#include "cli/signal_watch.h"

namespace sortie {

// Calls `attempt`, and after each failed run calls it again to resume, at most `most` more times.
// Bad input and signals end it at once.
void run_with_restarts(Invocation asked, int most, SignalWatch& signals,
                       const std::function<void(const Invocation&)>& attempt);

}  // namespace sortie
