#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/comm/store.h"
#include "sortie/errors.h"

namespace sortie {

// The job's first failure, when it was not this rank's own. The text names the rank that failed.
class PeerFailure : public RunError {
 public:
  using RunError::RunError;
};

// The job ended early because it was asked to, and nothing went wrong. The commands exit with 75.
class Stopped : public RunError {
 public:
  using RunError::RunError;
};

// get() answers this key with the present time of rank 0's steady clock, in nanoseconds.
inline constexpr const char* kClockKey = "clock";

// Before a master's HOST:PORT, if that is torchrun's agent, through which ranks find rank 0.
inline constexpr std::string_view kAgentScheme = "torchrun://";

// What a process's signals ask of its rank. A signal handler may set these.
struct Requests {
  std::atomic<bool> stop = false;    // finish the step, save, and end
  std::atomic<bool> report = false;  // say what each rank is doing
};

struct Activity {
  std::string text;      // completes "rank 3 ..."
  bool waiting = false;  // for another rank
};

// Knows what a rank is doing within a round.
class Witness {
 public:
  virtual ~Witness() = default;
  // On the control thread, so it must not block. Without an answer, it is asked again soon.
  virtual std::optional<Activity> testify() = 0;
};

struct ControlOptions {
  int rank = 0;
  int world_size = 1;
  std::string master;        // HOST:PORT; unused with one rank, which opens no socket
  int listener = -1;         // rank 0 only: a socket that already listens on `master`, to take over
  std::string token;         // the job's secret; may be empty only on loopback
  bool spans_hosts = false;  // known to, so a host's own name must not stand for loopback
  bool name_may_be_late = false;  // the master's name may resolve only once its host has started
  // What all ranks must agree on, by name.
  std::map<std::string, std::string> fingerprint;
  std::chrono::milliseconds rendezvous_timeout = std::chrono::seconds(60);
  std::chrono::milliseconds heartbeat_timeout = std::chrono::seconds(10);
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(600);  // rank 0's counts
  // How long a request to stop waits for a source that has nothing to read.
  std::chrono::milliseconds input_patience = std::chrono::seconds(1);
  Requests* requests = nullptr;
  // Rank 0 only: gets a line for each rank, after a request or a stall.
  std::function<void(const std::string&)> on_report;
  // Called on the control thread with what check() would throw, if the job has failed and this rank
  // does not leave, as when it is inside an operator. It should end the process.
  std::function<void(std::exception_ptr)> abandon;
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
  // Throws if some rank has failed, died or frozen, or all have stalled, with the same text on all
  // ranks: RunError if this rank failed ("rank 3 failed: CAUSE"), else PeerFailure. Throws Stopped
  // if a request to stop could not wait for the step. Costs one atomic load.
  virtual void check() const = 0;

  // Stops the job because this rank failed. Throws PeerFailure if another failure came first, as
  // when this one is only a connection that a dead peer broke.
  virtual void fail(const std::string& cause) = 0;

  // Says that this rank did something. Costs one atomic store.
  virtual void note_progress() = 0;
  // While set, this rank counts as making progress: it waits for the world, not for a rank.
  virtual void set_awaiting_input(bool awaiting) = 0;
  // Set during a round. Without one, the rank is connecting, loading or saving, which may take ten
  // minutes however short the stall timeout is.
  virtual void set_witness(Witness* witness) = 0;

  // Whether the job should end after this step. Ranks learn that at different times, so they must
  // agree on it before they act.
  virtual bool stop_requested() const = 0;

  // Waits for a set(), and removes the entry. Nothing if `patience` runs out; the call may then be
  // repeated. Throws like check(). Any thread may call this, get() and set().
  virtual std::optional<std::string> take(const std::string& key,
                                          std::chrono::milliseconds patience) = 0;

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
