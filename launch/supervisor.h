#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "launch/last_words.h"
#include "launch/pipe.h"
#include "launch/process.h"
#include "launch/signal_watch.h"

namespace sortie {

// The processes of a job's ranks on this host. None outlives this object, or the thread that
// started it.
class Supervisor {
 public:
  Supervisor(SignalWatch& signals, std::chrono::duration<double> heartbeat_timeout, int first_rank);
  ~Supervisor();

  int last_words_pipe() const { return last_words_.writer(); }

  // Starts the next rank.
  void start(const ChildCommand& command);

  // Passes on requests to stop or to report, and returns when every rank has succeeded. Otherwise
  // ends them all, and throws Stopped, or an error that names the first failure.
  void wait();

 private:
  using Clock = SignalWatch::Clock;

  struct Rank {
    pid_t pid = 0;
    bool stopped = false;
    std::optional<int> status;  // from waitpid, once it has ended
    std::optional<LastWords> words;
  };

  // Returns at the first failure or interrupt, or when all ranks have ended.
  void watch();
  void pass_on_requests();
  void await_ends(Clock::time_point deadline);
  void take_news();
  void signal_all(int signal) const;
  void kill_all();
  bool any_alive() const;
  bool any_running() const;
  bool any_succeeded() const;
  [[noreturn]] void throw_verdict() const;

  SignalWatch& signals_;
  Clock::duration heartbeat_timeout_;
  int first_rank_;
  Pipe last_words_;
  LastWordsReader words_reader_;
  std::vector<Rank> ranks_;
  bool stopping_ = false;
  std::optional<int> first_failed_;  // these three are indices of ranks_
  std::optional<int> first_stopped_;
  std::optional<int> first_follower_;
};

}  // namespace sortie
