#pragma once

#include <cstdint>
#include <string>

#include "interceptors/message.h"

namespace sortie {

// All that an interceptor can do to the world. No call blocks.
class Context {
 public:
  virtual ~Context() = default;

  virtual int64_t step() const = 0;

  // Whether the node's next firing is the next entry of this rank's order.
  virtual bool has_turn(int node) = 0;
  // See Worker::fire. On false, the node keeps its turn and gets kYourTurn when it may try again.
  [[nodiscard]] virtual bool launch(int node, int firing, bool run_ops) = 0;
  // Lets the token's send go when its turn comes. Returns its rows.
  virtual int64_t release(int edge, int token) = 0;
  virtual void end_turn() = 0;

  // To the node at the other end of the message's edge.
  virtual void send(const Message& message) = 0;

  // For traces and stall reports.
  virtual std::string describe(int node) const = 0;  // 29 (forward on rank 7)
  virtual std::string next_in_order() const = 0;
  virtual std::string awaited_by_launch() const = 0;
  virtual void trace(int node, const std::string& text) const = 0;
};

}  // namespace sortie
