#pragma once

#include <vector>

#include "sortie/operator.h"

namespace sortie {

// For each pair of a head's features, the angle by which `rope` turns it per position.
std::vector<float> rotary_frequencies(const Attributes& attributes);

}  // namespace sortie
