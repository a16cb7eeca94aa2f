// What a cond does in each round of its loop, on the host. Every mp rank runs its own, on equal
// tensors, so they decide alike.
#pragma once

#include <functional>

#include "runtime/exec/action.h"

namespace sortie {

// Takes what has come back from the loop's shelves, and puts on them what goes out next. Returns
// how much work is unfinished; the loop ends with a round in which that is 0.
using CondPolicy = std::function<int64_t()>;

// A slot holds a micro-batch, whose rows leave as they finish.
CondPolicy iterate_micro_batches(const ActionSite& site);
// A slot holds the next tokens of some sequences.
CondPolicy decode_sequences(const ActionSite& site);

Action cond_action(const ActionSite& site);
Action end_loop_action(const ActionSite& site);
Action keep_action(const ActionSite& site);
Action recall_action(const ActionSite& site);

}  // namespace sortie
