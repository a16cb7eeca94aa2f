#include "cli/supervisor.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "cli/exit_status.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Reason = LastWords::Reason;

// Ranks hear of a failure within milliseconds; this is their time to tidy up and leave.
constexpr auto kGrace = std::chrono::milliseconds(500);

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

bool succeeded(int status) {
  return WIFEXITED(status) && WEXITSTATUS(status) == kSuccess;
}

std::string describe_end(int status) {
  if (WIFEXITED(status)) return fmt::format("it exited with status {}.", WEXITSTATUS(status));
  const std::string_view hint =
      WTERMSIG(status) == SIGKILL ? " If nobody sent that, the host ran out of memory." : "";
  return fmt::format("it was killed by {}.{}", signal_name(WTERMSIG(status)), hint);
}

}  // namespace

Supervisor::Supervisor(SignalWatch& signals, std::chrono::duration<double> heartbeat_timeout)
    : signals_(signals),
      heartbeat_timeout_(std::chrono::ceil<Clock::duration>(heartbeat_timeout)) {}

Supervisor::~Supervisor() {
  kill_all();
}

void Supervisor::start(const RankCommand& command) {
  const int rank = static_cast<int>(ranks_.size());
  const std::vector<char*> arguments = c_strings(command.arguments);
  const std::vector<char*> environment = c_strings(command.environment);
  const std::string cannot_run = fmt::format("cannot run {}: ", printable(command.binary));
  const pid_t launcher = getpid();

  const pid_t pid = fork();
  if (pid < 0) {
    throw std::system_error(errno, std::generic_category(),
                            fmt::format("cannot start rank {}", rank));
  }
  if (pid > 0) {
    ranks_.push_back({.pid = pid});
    return;
  }

  // Other threads may have held locks at the fork, so nothing below allocates.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(kRunFailed);
  for (const int descriptor : command.inherited) fcntl(descriptor, F_SETFD, 0);
  execve(command.binary.c_str(), arguments.data(), environment.data());

  const std::string_view cause = strerrordesc_np(errno);
  LastWords words(rank, Reason::kFailed, cannot_run);
  const size_t used = std::strlen(words.text.data());
  cause.copy(words.text.data() + used, words.text.size() - 1 - used);
  words.send(last_words_pipe());
  _exit(kRunFailed);
}

void Supervisor::wait() {
  watch();
  if (signals_.interrupted()) {
    // Held still meanwhile, so that none reports the end of another as a failure.
    for (const int signal : {SIGSTOP, SIGTERM, SIGCONT}) signal_all(signal);
  }
  await_ends(Clock::now() + kGrace);
  if (!any_alive() && !first_failed_ && !first_follower_) return;
  kill_all();
  signals_.throw_if_interrupted();
  throw_verdict();
}

void Supervisor::watch() {
  // Ranks notice a frozen peer themselves, unless none is left to notice.
  std::optional<Clock::time_point> frozen_at;
  while (!signals_.interrupted()) {
    take_news();
    if (!any_alive() || first_failed_ || first_follower_) return;
    if (any_running()) {
      frozen_at.reset();
    } else if (!frozen_at) {
      frozen_at = Clock::now() + heartbeat_timeout_;
    } else if (Clock::now() >= *frozen_at) {
      throw RunError(fmt::format("rank {} is frozen: a signal stopped it {:g} s ago.",
                                 std::ranges::find_if(ranks_, &Rank::stopped) - ranks_.begin(),
                                 std::chrono::duration<double>(heartbeat_timeout_).count()));
    }
    const bool was_suspended = signals_.wait(last_words_.reader(), frozen_at);
    if (was_suspended) frozen_at.reset();  // Ctrl-Z stops the ranks along with their launcher
  }
}

void Supervisor::await_ends(Clock::time_point deadline) {
  for (take_news(); any_alive() && Clock::now() < deadline; take_news()) {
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
      if (!succeeded(status)) failed.push_back(static_cast<int>(index));
    }
  }

  // Read second: a rank speaks before it ends, so one that has ended silently really is silent.
  std::optional<int> first_to_own_up;
  while (const std::optional<LastWords> words = LastWords::receive(last_words_.reader())) {
    ranks_.at(words->rank).words = words;
    std::optional<int>& first =
        words->reason == Reason::kFollowed ? first_follower_ : first_to_own_up;
    if (!first) first = words->rank;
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
  signal_all(SIGKILL);
  for (Rank& rank : ranks_) {
    int status = 0;
    if (!rank.status) TEMP_FAILURE_RETRY(waitpid(rank.pid, &status, 0));
    rank.status = rank.status.value_or(status);
  }
}

bool Supervisor::any_alive() const {
  return std::ranges::any_of(ranks_, [](const Rank& rank) { return !rank.status; });
}

bool Supervisor::any_running() const {
  return std::ranges::any_of(ranks_,
                             [](const Rank& rank) { return !rank.status && !rank.stopped; });
}

void Supervisor::throw_verdict() const {
  const int first = first_failed_ ? *first_failed_ : *first_follower_;
  const Rank& rank = ranks_[first];
  if (rank.words) rank.words->throw_verdict();
  throw RunError(fmt::format("rank {} failed first: {}", first, describe_end(*rank.status)));
}

}  // namespace sortie
