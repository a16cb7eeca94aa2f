#pragma once

#include <string>

namespace sortie {

struct PlanOptions {
  int ranks = 0;
  int top = 5;
  int rounds = 3;          // of measuring
  std::string costs;       // a file to read instead of measuring
  std::string save_costs;  // a file to write
  bool json = false;
};

}  // namespace sortie
