// What the sequence kernels of every device share.
#pragma once

#include <array>
#include <string>

#include "runtime/device.h"

namespace sortie {

// BadIndex's text.
std::string describe_bad_length(int64_t length, int64_t most);

// Which inputs of lstm_grad_gates are the gradients of y, h and c: 0 for one that it is not given.
std::array<size_t, 3> given_lstm_gradients(const Attributes& attributes);

}  // namespace sortie
