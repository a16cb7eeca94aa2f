#pragma once

#include "graph/builder.h"

namespace sortie {

// Under --v 4, logs what each pass has made. Otherwise it is empty, and nothing is printed.
PassObserver pass_log();

}  // namespace sortie
