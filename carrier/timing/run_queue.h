#pragma once

#include <cstdint>

#include "runtime/io/file.h"

namespace sortie {

// The kernel's account of the thread that made this object.
class RunQueue {
 public:
  RunQueue();

  // How long the thread has been ready to run, but without a core. 0 if the kernel does not say.
  int64_t nanoseconds_waited() const;

 private:
  File statistics_;
};

}  // namespace sortie
