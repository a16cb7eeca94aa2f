// Sends results to rank 0, in pieces, so that no rank needs memory or a file system for the whole.
#pragma once

#include "carrier/control/control.h"
#include "runtime/exec/rank_state.h"

namespace sortie {

// `tensor` is in host memory.
void send_rows(Control& control, int fetch, int replica, int64_t step, const Tensor& tensor);

// The shards that this rank owns, if it is of the first replica.
void send_weights(Control& control, const RankState& rank);

}  // namespace sortie
