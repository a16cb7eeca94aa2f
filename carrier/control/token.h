#pragma once

#include <string>

namespace sortie {

// A secret for one job.
std::string fresh_token();

}  // namespace sortie
