#pragma once

#include <vector>

#include "tools/doctor/samples.h"

namespace sortie::doctor {

struct LstmOperands {
  Array x;
  Array lengths;
  Array input_weight;
  Array recurrent_weight;
  Array bias;
  Array dy;
};

// The lstm kernels pass one another memory whose layout is the device's own. So each one's sample
// runs those before it too, and that memory is no output.
std::vector<Sample> lstm_samples(const Layout& layout, const LstmOperands& operands);

}  // namespace sortie::doctor
