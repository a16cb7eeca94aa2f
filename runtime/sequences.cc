#include "runtime/sequences.h"

#include <fmt/core.h>

namespace sortie {

std::string describe_bad_length(int64_t length, int64_t most) {
  return fmt::format("length {} is out of range: a row has 0 to {} positions", length, most);
}

std::array<size_t, 3> given_lstm_gradients(const Attributes& attributes) {
  size_t next = 3;  // after the lengths, the saved memory and the weight
  const auto take = [&](const char* name) { return attributes.flag(name) ? next++ : 0; };
  return {take("dy"), take("dh"), take("dc")};
}

}  // namespace sortie
