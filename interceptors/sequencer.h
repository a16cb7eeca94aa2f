#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "interceptors/actor_host.h"
#include "interceptors/interceptor.h"
#include "proto/views.h"
#include "runtime/exec/worker.h"

namespace sortie {

// Hands a message to the Sequencer of its graph on `rank`, which may be the sender's own.
using Outbox = std::function<void(int rank, const Message&)>;

// Runs one graph on one rank. It spawns an actor for each of the rank's nodes and walks the rank's
// part of the global order: it posts each transfer at its turn, and passes the turn between actors.
class Sequencer final : private Context {
 public:
  Sequencer(const plan::Plan& plan, int graph, int rank, ActorHost& host, Worker& worker,
            Outbox outbox);
  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;

  void begin_round(int64_t step);
  bool round_done() const { return next_ == order_.size(); }

  // Into the mailbox of the node that the message is for. It may come between rounds.
  void deliver(const Message& message);
  // Whether the round could go on once the device has caught up.
  bool launch_waits() const { return launch_waits_ || filler_waits_; }
  // Says that a transfer or the device has moved, so a launch that waits for one may go on.
  void retry() { turn_noticed_ = turn_noticed_ && !launch_waits_; }
  // Runs actors and posts transfers until neither can go on. Returns whether any did. A loop's
  // round starts over here, so it is done only when its cond has said stop.
  bool run();
  // For when nothing else can move: runs one instruction of the next W, if its window is open. So
  // the late task is held up by one kernel at most. Returns whether it did.
  bool fill_bubble();

  // What the round waits for, as a sentence.
  std::string describe_wait() const;

 private:
  struct Entry {
    plan::Lane::Entry::Kind kind;
    int id;
    int index;
    int lead;
  };
  struct Route {
    int producer_rank;
    int consumer_rank;
  };

  int64_t step() const override { return step_; }
  bool has_turn(int node) override;
  bool launch(int node, int firing, bool run_ops) override;
  int64_t release(int edge, int token) override;
  void end_turn() override;
  void send(const Message& message) override;
  std::string describe(int node) const override;
  std::string next_in_order() const override;
  std::string awaited_by_launch() const override { return worker_.awaited(); }
  void trace(int node, const std::string& text) const override;

  bool hears_of_another_round(int node);
  bool post_transfers();
  bool post(const Entry& entry);
  std::string name_of(int node) const;

  const plan::Plan& plan_;
  const plan::Graph& graph_;
  const InterceptorIds ids_;
  int rank_;
  ActorHost& host_;
  Worker& worker_;
  Outbox outbox_;
  std::vector<Entry> order_;
  std::vector<size_t> fillers_;                           // the places of the Ws in `order_`
  std::vector<std::optional<Interceptor>> interceptors_;  // by node
  std::vector<int> actors_;                               // by node
  std::vector<Route> routes_;                             // by edge
  std::vector<int> unsent_;                               // by edge: tokens that are released

  int64_t step_ = 0;
  size_t next_ = 0;
  size_t next_filler_ = 0;
  int verdict_edge_ = -1;  // that ends on this rank
  bool repeats_ = false;
  bool turn_noticed_ = false;
  bool launch_waits_ = false;
  bool filler_waits_ = false;
};

}  // namespace sortie
