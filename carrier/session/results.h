// Sends results to rank 0, in pieces, so that no rank needs memory or a file system for the whole.
#pragma once

#include "carrier/control/control.h"
#include "sortie/tensor.h"

namespace sortie {

// `tensor` is in host memory.
void send_rows(Control& control, int fetch, int replica, int64_t step, const Tensor& tensor);

}  // namespace sortie
