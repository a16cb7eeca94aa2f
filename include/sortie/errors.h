#pragma once

#include <stdexcept>

namespace sortie {

// A job, flag or file is wrong, and nothing ran. The commands exit with 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A run started and failed. The commands exit with 1.
class RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace sortie
