#pragma once

#include <cstdint>

namespace sortie {

// How far a run has come.
struct RunPosition {
  int64_t step = 0;  // the last one done
  int64_t rows = 0;  // that all steps have taken
  bool stream_ended = false;

  bool operator==(const RunPosition&) const = default;
};

}  // namespace sortie
