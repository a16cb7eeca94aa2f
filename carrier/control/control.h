#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "runtime/comm/store.h"
#include "sortie/errors.h"

namespace sortie {

// The job's first failure, when it was not this rank's own. The text names the rank that failed.
class PeerFailure : public RunError {
 public:
  using RunError::RunError;
};

struct ControlOptions {
  int rank = 0;
  int world_size = 1;
  std::string master;  // HOST:PORT; unused with one rank, which opens no socket
  int listener = -1;   // rank 0 only: a socket that already listens on `master`, to take over
  std::string token;   // the job's secret; may be empty only on loopback
  // What all ranks must agree on, by name: "version", "job", "plan", "data".
  std::map<std::string, std::string> fingerprint;
  std::chrono::milliseconds rendezvous_timeout = std::chrono::seconds(60);
  std::chrono::milliseconds heartbeat_timeout = std::chrono::seconds(10);
  // Called from any thread once check() would throw.
  std::function<void()> wake;
  // Rank 0 only: gets each send_result() of every rank, one at a time and in each rank's order.
  // What it throws fails the job. It has a thread of its own, which ends with the Control.
  std::function<void(const std::string&)> on_result;
};

// A rank's line to rank 0: rendezvous, liveness, the first failure, and results. It has its own
// thread, so a long kernel does not silence it.
class Control : public Store {
 public:
  // Throws if some rank has failed, died or frozen, with the same text on all ranks: RunError if
  // this rank failed ("rank 3 failed: CAUSE"), else PeerFailure. Costs one atomic load.
  virtual void check() const = 0;

  // Stops the job because this rank failed. Throws PeerFailure if another failure came first, as
  // when this one is only a connection that a dead peer broke.
  virtual void fail(const std::string& cause) = 0;

  // Says that this rank did something. Costs one atomic store.
  virtual void note_progress() = 0;
  // While set, this rank counts as making progress: it waits for the world, not for a rank.
  virtual void set_awaiting_input(bool awaiting) = 0;
  // How long no rank of the job has made progress, give or take two heartbeats.
  virtual std::chrono::milliseconds idle_for() const = 0;

  virtual void send_result(const std::string& result) = 0;

  // Returns once every rank has called it and rank 0 has handled all results. Rank 0 then runs
  // `conclude` before any rank is released. Ranks may leave afterwards. Throws like check().
  virtual void finish(const std::function<void()>& conclude) = 0;

  // This rank's numeric IP address on the way to the master; loopback with one rank.
  virtual std::string local_address() const = 0;
};

// Returns once all ranks have joined, in any order. Throws InputError for a bad address, a busy
// port or ranks that differ, and RunError that lists the missing ranks at the deadline.
std::unique_ptr<Control> join_job(ControlOptions options);

}  // namespace sortie
