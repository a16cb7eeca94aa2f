#pragma once

#include <cstdint>

namespace sortie {

// What interceptors tell one another. Plain data, so that it can cross shared memory.
struct Message {
  enum class Kind : int32_t {
    kDataIsReady,    // to an edge's consumer
    kDataIsUseless,  // to its producer: the credit for a slot
    kYourTurn,       // from the node's own carrier; never leaves the rank
  };
  Kind kind = Kind::kDataIsReady;
  int32_t graph = 0;
  int32_t edge = 0;
  int32_t micro_batch = 0;  // the edge's token within the step
  int64_t step = 0;
  int64_t rows = 0;
  int64_t layout = 0;  // how an opaque task has packed its tensors into the token

  bool operator==(const Message&) const = default;
};

}  // namespace sortie
