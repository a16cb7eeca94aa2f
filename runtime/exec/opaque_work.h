#pragma once

#include "runtime/exec/action.h"

namespace sortie {

// The owner of opaque tasks. It decides what each of the Plan's instructions does, and what its
// tokens hold: DATA_IS_READY names their layout, which means nothing to anyone else.
class OpaqueWork {
 public:
  virtual ~OpaqueWork() = default;

  // In place of make_action, which it may call.
  virtual Action action_for(const ActionSite& site) = 0;

  // Where this rank keeps the layout of a token that it has written or been told of.
  virtual int64_t& layout_of(int graph, int edge, int token) = 0;
};

}  // namespace sortie
