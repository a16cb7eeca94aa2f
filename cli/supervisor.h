#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/last_words.h"
#include "cli/pipe.h"
#include "cli/signal_watch.h"

namespace sortie {

struct RankCommand {
  std::string binary;
  std::vector<std::string> arguments;    // from argv[0]
  std::vector<std::string> environment;  // NAME=value
  std::vector<int> inherited;            // descriptors that stay open
};

// The processes of a job's ranks. None outlives this object, or the thread that started it.
class Supervisor {
 public:
  Supervisor(SignalWatch& signals, std::chrono::duration<double> heartbeat_timeout);
  ~Supervisor();

  int last_words_pipe() const { return last_words_.writer(); }

  // Starts the next rank, from 0.
  void start(const RankCommand& command);

  // Returns when every rank has succeeded. Otherwise stops them all, and throws RunError or
  // InputError with one line that names the rank that failed first.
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
  void await_ends(Clock::time_point deadline);
  void take_news();
  void signal_all(int signal) const;
  void kill_all();
  bool any_alive() const;
  bool any_running() const;
  [[noreturn]] void throw_verdict() const;

  SignalWatch& signals_;
  Clock::duration heartbeat_timeout_;
  Pipe last_words_;
  std::vector<Rank> ranks_;
  std::optional<int> first_failed_;
  std::optional<int> first_follower_;
};

}  // namespace sortie
