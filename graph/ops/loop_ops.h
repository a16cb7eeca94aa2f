// The ops that stand for the fields of a COND task. A job cannot name them. Their attribute "carry"
// says which of the loop's carries they belong to.
#pragma once

#include "graph/ops/op.h"

namespace sortie {

// Makes a carry's `name` from its `first`.
const OpDefinition& first_op();
// Takes its `next` and its `name`, and makes its `last` if the attribute "last" is set.
const OpDefinition& next_op();
const OpDefinition& until_op();

}  // namespace sortie
