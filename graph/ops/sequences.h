#pragma once

#include "graph/ops/op.h"

namespace sortie {

// The built-in `pad`, for passes that add one: a user's operator may have taken its name.
const OpDefinition& pad_op();

}  // namespace sortie
