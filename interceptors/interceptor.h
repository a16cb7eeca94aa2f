#pragma once

#include <optional>
#include <string>
#include <vector>

#include "interceptors/context.h"

namespace sortie {

namespace plan {
class Graph;
class Node;
}  // namespace plan

// The behaviour of a task node's actor. It records each message, then fires as often as it can:
// when every input is ready, every output has a free slot, and it is its turn.
//
// The kinds of node differ only in their ports and periods. A source has no inputs, and a sink no
// outputs. An amplifier keeps an input for several firings, sends one output for several, or runs
// its ops on only some. A compute node is the case in which all periods are 1.
class Interceptor {
 public:
  Interceptor(const plan::Graph& graph, int graph_id, int node);

  void begin_round(const Context& context);
  void receive(const Message& message, Context& context);

  // The rows that DATA_IS_READY told of a token, once it has come.
  std::optional<int64_t> announced_rows(int edge, int token) const;

  // What keeps it from firing, completing "waits for ...". Empty if only its turn does.
  std::string awaited(const Context& context) const;

 private:
  static constexpr int kFree = -1;

  struct Port {
    struct Slot {
      int token = kFree;
      int64_t rows = 0;
    };
    int edge = 0;
    int peer = 0;
    std::vector<Slot> slots;

    Slot& slot(int token) { return slots[token % slots.size()]; }
    const Slot& slot(int token) const { return slots[token % slots.size()]; }
  };

  int next_firing() const { return order_[fired_]; }
  int incoming_token() const { return next_firing() / reply_up_per_steps_; }
  int outgoing_token() const { return next_firing() / send_down_per_steps_; }
  const Port* missing_input() const;
  const Port* full_output() const;

  void record(const Message& message, const Context& context);
  bool fire(Context& context);
  void tell(const Port& port, Message::Kind kind, int token, int64_t rows, Context& context) const;
  void trace_wait(const Context& context);

  const plan::Node& node_;
  int graph_;
  int id_;
  int send_down_per_steps_;
  int reply_up_per_steps_;
  std::vector<Port> inputs_;  // both sorted by edge
  std::vector<Port> outputs_;
  std::vector<int> order_;  // of its firings within a round
  int fired_ = 0;           // in this round
  int64_t firings_ = 0;     // over all steps
  bool launching_ = false;
  std::string traced_wait_;
};

}  // namespace sortie
