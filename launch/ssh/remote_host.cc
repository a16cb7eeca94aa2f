#include "launch/ssh/remote_host.h"

#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <csignal>
#include <filesystem>

#include "base/text.h"
#include "carrier/folder/output_folder.h"
#include "carrier/folder/staged_result.h"
#include "launch/say.h"
#include "launch/ssh/file_copy.h"

namespace sortie {
namespace {

using wire::HostFrame;

constexpr std::chrono::minutes kPatienceWithTheReader{10};

}  // namespace

RemoteHost::RemoteHost(std::string name, int first_rank, int ranks, const HostsJob& job,
                       const Pipe& news)
    : name_(std::move(name)),
      first_rank_(first_rank),
      ranks_(ranks),
      job_(job),
      news_(news),
      session_(name_, job.rendezvous_timeout),
      thread_([this] { serve(); }) {}

RemoteHost::~RemoteHost() {
  aborted_ = true;
  session_.line().cut();
  thread_.join();
}

RemoteHost::State RemoteHost::state() const {
  const std::scoped_lock lock(mutex_);
  return state_;
}

void RemoteHost::start(const std::string& master) {
  HostFrame frame;
  frame.set_start(master);
  tell(frame);
}

void RemoteHost::signal(int signal) {
  if (signal == SIGHUP) aborted_ = true;
  HostFrame frame;
  frame.set_signal(signal);
  tell(frame);
}

void RemoteHost::tell(const HostFrame& frame) {
  try {
    session_.line().send(frame);
  } catch (const LineLost&) {
    return;  // the host's thread reports it
  }
}

template <typename Change>
void RemoteHost::update(Change change) {
  const std::scoped_lock lock(mutex_);
  change();
  news_.wake();
}

// Results that cannot be brought back turn a success or a stop into a failure.
void RemoteHost::end_with(std::optional<Ending> ending) {
  if (ending &&
      (ending->reason == Ending::Reason::kFailed || ending->reason == Ending::Reason::kBadInput)) {
    ending->text = fmt::format("on host {}, {}", printable(name_), ending->text);
  }
  update([&] {
    state_.ended = true;
    if (!state_.ending || state_.ending->reason == Ending::Reason::kStopped) {
      state_.ending = std::move(ending);
    }
  });
}

void RemoteHost::serve() {
  try {
    prepare();
    take_in();
  } catch (const LineLost& loss) {
    const std::string ranks =
        ranks_ == 1 ? fmt::format("rank {} is", first_rank_)
                    : fmt::format("ranks {}-{} are", first_rank_, first_rank_ + ranks_ - 1);
    end_with(
        Ending{.text = state().ready
                           ? fmt::format("{} cut off: the ssh connection {}.", ranks, loss.what())
                           : fmt::format("Sortie did not start: the ssh connection {}. Check that "
                                         "`ssh {} true` works without a prompt.",
                                         loss.what(), printable(name_))});
  } catch (const std::exception&) {
    end_with(Ending::of(std::current_exception()));
  }
  session_.line().cut();  // so that no signal waits for a host that nobody listens to
  update([&] { state_.closed = true; });
}

void RemoteHost::prepare() {
  HostLine& line = session_.line();
  if (session_.start_agent(job_.program) && !job_.quiet) {
    say(fmt::format("copied the program to {}.", printable(name_)));
  }
  HostFrame frame;
  *frame.mutable_offer() = job_.offer;
  frame.mutable_offer()->set_first_rank(first_rank_);
  frame.mutable_offer()->set_ranks(ranks_);
  line.send(frame);
  line.keep_alive(job_.heartbeat_timeout);
  const wire::HostNeeds needs = await(HostFrame::kNeeds).needs();
  send_files(needs);
  frame.set_ready(true);
  line.send(frame);
  await(HostFrame::kReady);
  update([&] { state_.ready = needs; });
}

HostFrame RemoteHost::await(HostFrame::KindCase kind) {
  while (true) {
    HostFrame frame = session_.line().receive();
    if (frame.kind_case() == kind) return frame;
    if (const std::optional<Ending> ending = Ending::decode(frame.ending())) ending->raise();
  }
}

void RemoteHost::send_files(const wire::HostNeeds& needs) {
  HostFrame frame;
  try {
    int64_t bytes = 0;
    for (const int input : needs.inputs()) {
      for (const std::string& file : job_.offer.inputs().at(input).files()) {
        bytes += send_file(file, std::filesystem::path(file).relative_path(),
                           [&](wire::FileChange change) {
                             *frame.mutable_input() = std::move(change);
                             session_.line().send(frame);
                           })
                     .value_or(0);
      }
    }
    if (bytes > 0 && !job_.quiet) {
      say(fmt::format("copied {} of the job's files to {}.", format_bytes(bytes),
                      printable(name_)));
    }
    if (needs.shares_out() || (first_rank_ != 0 && !job_.resumes)) return;
    FolderSender(job_.offer.out()).send_changes([&](wire::FileChange change) {
      *frame.mutable_out() = std::move(change);
      session_.line().send(frame);
    });
  } catch (const LineLost&) {
    await(HostFrame::kReady);  // the agent may have said why, as when its disk is full
    throw;
  }
}

void RemoteHost::take_in() {
  std::vector<std::string> inputs;
  for (const wire::HostOffer::Input& input : job_.offer.inputs()) {
    inputs.insert(inputs.end(), input.files().begin(), input.files().end());
  }
  std::optional<PinnedFolder> folder;
  std::optional<FolderReceiver> out;
  const auto receive = [&](const wire::FileChange& change) {
    if (!out) {
      out.emplace(folder.emplace(job_.offer.out()).path(), inputs);
      if (first_rank_ == 0) {
        lock_output_folder(*folder);  // that rank has locked only its copy
        settle_stage(folder->path());
      }
    }
    out->apply(change);
  };
  for (HostFrame frame; !frame.has_done();) {
    frame = session_.line().receive();
    if (frame.has_ending()) end_with(Ending::decode(frame.ending()));
    if (frame.has_out() && !job_.offer.out().empty()) receive(frame.out());
    if (frame.has_output()) print(frame.output());
  }
  // The connection closes once the host is tidy, and the last of its logs have come.
  try {
    session_.line().receive();
  } catch (const LineLost&) {
    return;
  }
}

// In pieces that cannot block, so that a stuck reader keeps no aborted job from ending.
void RemoteHost::print(std::string_view output) const {
  for (std::chrono::milliseconds waited{}; !output.empty();) {
    pollfd room{STDOUT_FILENO, POLLOUT, 0};
    if (poll(&room, 1, kLinePoll.count()) > 0) {
      const ssize_t count =
          write(STDOUT_FILENO, output.data(), std::min<size_t>(output.size(), PIPE_BUF));
      if (count < 0 && errno != EINTR && errno != EAGAIN) return;
      output.remove_prefix(std::max<ssize_t>(count, 0));
      waited = {};
    } else if (aborted_) {
      return;
    } else if ((waited += kLinePoll) >= kPatienceWithTheReader) {
      throw RunError(fmt::format("the reader of standard output has taken nothing for {} minutes.",
                                 kPatienceWithTheReader.count()));
    }
  }
}

}  // namespace sortie
