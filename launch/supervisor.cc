#include "launch/supervisor.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>

#include "base/printable_lines.h"
#include "carrier/control/greeting.h"
#include "launch/ending.h"
#include "launch/exit_status.h"
#include "launch/rank_environment.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Reason = Ending::Reason;

// Ranks hear of a failure within milliseconds; this is their time to tidy up and leave.
constexpr auto kGrace = std::chrono::milliseconds(500);
// Once one rank has succeeded, the others have only their devices and checkpoints to tidy up.
constexpr auto kTimeToLeave = std::chrono::minutes(10);

class Supervisor {
 public:
  Supervisor(SignalWatch& signals, std::chrono::milliseconds heartbeat_timeout, int first_rank)
      : signals_(signals), heartbeat_timeout_(heartbeat_timeout), first_rank_(first_rank) {}
  ~Supervisor() { kill_all(); }

  void start_next(ChildCommand command) {
    command.hand_down(kLastWordsVariable, last_words_.writer());
    ranks_.push_back({.pid = start_child(command)});
  }

  void wait();

 private:
  using Clock = SignalWatch::Clock;

  struct Rank {
    pid_t pid = 0;
    bool stopped = false;
    std::optional<int> status;  // from waitpid, once it has ended
    std::optional<Ending> words;

    bool alive() const { return !status; }
    bool running() const { return !status && !stopped; }
    bool succeeded() const {
      return status && WIFEXITED(*status) && WEXITSTATUS(*status) == kSuccess;
    }
  };

  // Returns at the first failure or interrupt, or when all ranks have ended.
  void watch();
  void pass_on_requests();
  void await_ends(Clock::time_point deadline);
  void take_news();
  void signal_all(int signal) const;
  void kill_all();
  bool any(bool (Rank::*is)() const) const { return std::ranges::any_of(ranks_, is); }
  [[noreturn]] void throw_verdict() const;

  SignalWatch& signals_;
  std::chrono::milliseconds heartbeat_timeout_;
  int first_rank_;
  Pipe last_words_{Pipe::kMessages};
  std::vector<Rank> ranks_;
  bool stopping_ = false;
  std::optional<int> first_failed_;  // these three are indices of ranks_
  std::optional<int> first_stopped_;
  std::optional<int> first_follower_;
};

void Supervisor::wait() {
  watch();
  if (!signals_.interrupted()) await_ends(Clock::now() + kGrace);
  if (!any(&Rank::alive) && !first_failed_ && !first_follower_ && !first_stopped_) return;
  kill_all();
  signals_.throw_if_interrupted();
  throw_verdict();
}

void Supervisor::watch() {
  std::optional<Clock::time_point> frozen_at;
  std::optional<Clock::time_point> overdue_at;
  while (!signals_.interrupted()) {
    take_news();
    if (!any(&Rank::alive) || first_failed_ || first_follower_) return;
    // Once one rank has succeeded, the job is over, and there is nothing to ask of the others.
    if (!any(&Rank::succeeded)) {
      pass_on_requests();
    } else if (!overdue_at) {
      overdue_at = Clock::now() + kTimeToLeave;
    } else if (Clock::now() >= *overdue_at) {
      const auto alive = std::ranges::find_if(ranks_, &Rank::alive);
      throw RunError(fmt::format("the job has finished, but rank {} has not exited in {} minutes.",
                                 first_rank_ + (alive - ranks_.begin()), kTimeToLeave.count()));
    }
    // Ranks notice a frozen peer themselves, unless none runs, or their heartbeats have ended.
    const auto stopped = std::ranges::find_if(ranks_, &Rank::stopped);
    if (stopped == ranks_.end() || (any(&Rank::running) && !any(&Rank::succeeded))) {
      frozen_at.reset();
    } else if (!frozen_at) {
      frozen_at = Clock::now() + heartbeat_timeout_;
    } else if (Clock::now() >= *frozen_at) {
      throw RunError(fmt::format("{}rank {} is frozen: a signal stopped it {:g} s ago.",
                                 any(&Rank::succeeded) ? "the job has finished, but " : "",
                                 first_rank_ + (stopped - ranks_.begin()),
                                 std::chrono::duration<double>(heartbeat_timeout_).count()));
    }
    const bool was_suspended =
        signals_.wait(last_words_.reader(), frozen_at ? frozen_at : overdue_at);
    if (was_suspended) frozen_at.reset();  // Ctrl-Z stops the ranks along with their launcher
  }
}

void Supervisor::pass_on_requests() {
  // Ranks that have not met yet cannot tell each other.
  const bool stop = signals_.stop_requested() || first_stopped_;
  if (stop && !std::exchange(stopping_, true)) signal_all(SIGUSR1);
  if (signals_.take_report_request() && !ranks_[0].status) kill(ranks_[0].pid, SIGQUIT);
}

void Supervisor::await_ends(Clock::time_point deadline) {
  for (take_news(); any(&Rank::alive) && Clock::now() < deadline; take_news()) {
    signals_.wait(last_words_.reader(), deadline);
  }
}

void Supervisor::take_news() {
  std::vector<int> failed;
  for (size_t index = 0; index < ranks_.size(); ++index) {
    Rank& rank = ranks_[index];
    int status = 0;
    while (!rank.status && waitpid(rank.pid, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0) {
      rank.stopped = WIFSTOPPED(status);
      if (WIFSTOPPED(status) || WIFCONTINUED(status)) continue;
      rank.status = status;
      if (!rank.succeeded()) failed.push_back(static_cast<int>(index));
    }
  }

  // Read second: a rank speaks before it ends, so one that has ended silently really is silent.
  std::optional<int> first_to_own_up;
  while (const std::optional<Ending> words = Ending::receive(last_words_.reader())) {
    const int index = words->rank - first_rank_;
    ranks_.at(index).words = words;
    std::optional<int>& first = words->reason == Reason::kFollowed  ? first_follower_
                                : words->reason == Reason::kStopped ? first_stopped_
                                                                    : first_to_own_up;
    if (!first) first = index;
  }
  for (const int rank : failed) {
    if (!first_failed_ && !ranks_[rank].words) first_failed_ = rank;
  }
  if (!first_failed_) first_failed_ = first_to_own_up;
}

void Supervisor::signal_all(int signal) const {
  for (const Rank& rank : ranks_) {
    if (!rank.status) kill(rank.pid, signal);
  }
}

void Supervisor::kill_all() {
  signal_all(SIGSTOP);  // so that none reports the end of another as a failure
  signal_all(SIGKILL);
  for (Rank& rank : ranks_) {
    int status = 0;
    if (!rank.status) TEMP_FAILURE_RETRY(waitpid(rank.pid, &status, 0));
    rank.status = rank.status.value_or(status);
  }
}

void Supervisor::throw_verdict() const {
  // A rank that was still joining takes a master that has stopped for dead.
  const int first = first_failed_.value_or(first_stopped_.value_or(first_follower_.value_or(0)));
  const Rank& rank = ranks_[first];
  if (rank.words) {
    std::fputs(printable_lines(rank.words->traceback).c_str(), stderr);
    rank.words->raise_verdict();
  }
  const int number = first_rank_ + first;
  throw RankFailure(number,
                    fmt::format("rank {} failed first: it {}", number, describe_end(*rank.status)));
}

}  // namespace

LocalRanks LocalRanks::all(int count) {
  LocalRanks ranks{.count = count, .token = fresh_token()};
  if (count > 1) {
    // Listening before any rank starts: no other job can take the port, and no rank has to retry.
    ranks.listener = listen_on_loopback();
    ranks.master = ranks.listener.local_endpoint().text();
  }
  return ranks;
}

void supervise(LocalRanks ranks, const std::function<ChildCommand(int rank)>& command_of,
               std::chrono::milliseconds heartbeat_timeout, SignalWatch& signals) {
  Supervisor supervisor(signals, heartbeat_timeout, ranks.first);
  for (int rank = ranks.first; rank < ranks.first + ranks.count && !signals.interrupted(); ++rank) {
    ChildCommand command = command_of(rank);
    // Never an argument, which any user of the host can read.
    command.set_variable(kTokenVariable, ranks.token);
    if (ranks.listener) command.hand_down(kListenerVariable, ranks.listener.fd());
    supervisor.start_next(std::move(command));
    ranks.listener = Socket();  // rank 0 has it now
  }
  supervisor.wait();
  signals.throw_if_interrupted();
}

}  // namespace sortie
