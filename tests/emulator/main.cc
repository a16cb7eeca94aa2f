// sortie-emulated: the command line on the emulator, with the ranks as threads of this process.
#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "base/text.h"
#include "carrier/control/control.h"
#include "carrier/control/socket.h"
#include "cli/commands.h"
#include "drivers/run_rank.h"
#include "launch/ending.h"
#include "launch/exit_status.h"
#include "launch/say.h"
#include "launch/standard_output.h"
#include "proto/views.h"
#include "tests/emulator/emulator.h"

namespace sortie {
namespace {

using Clock = SignalWatch::Clock;
using Reason = Ending::Reason;

// Ranks hear of a failure within milliseconds; this is their time to leave.
constexpr auto kGrace = std::chrono::seconds(5);

// Prints what the emulator has reported, which fails the run.
int final_status(int status) {
  const std::vector<std::string> reports = emulator::take_reports();
  if (reports.empty()) return status;
  for (const std::string& report : reports) say("emulator: " + report);
  const emulator::Settings settings = emulator::settings();
  say(fmt::format("the emulator made {} with SORTIE_EMULATOR_SEED={} SORTIE_EMULATOR_MODE={}.",
                  counted(std::ssize(reports), "report"), settings.seed, to_string(settings.mode)));
  return kRunFailed;
}

class RankThreads {
 public:
  void start(const Job& job, CarrierSetup setup) {
    setup.requests = &requests_;
    ++running_;
    threads_.emplace_back([this, &job, setup] {
      run(job, setup);
      --running_;
      news_.wake();
    });
  }

  // As Supervisor::wait().
  void wait(SignalWatch& signals) {
    std::optional<Clock::time_point> deadline;
    while (running_ > 0) {
      if (!deadline && first_failure()) deadline = Clock::now() + kGrace;
      if (signals.interrupted() || (deadline && Clock::now() >= *deadline)) abandon(signals);
      if (signals.stop_requested()) requests_.stop = true;
      if (signals.take_report_request()) requests_.report = true;
      signals.wait(news_.reader(), deadline);
      news_.drain();
    }
    threads_.clear();
    throw_failure(signals);
  }

 private:
  void run(const Job& job, const CarrierSetup& setup) {
    const int rank = setup.options.rank;
    try {
      run_rank(prepare_job({job, SourceMap()}, {}), setup, {});
    } catch (const std::exception&) {
      const Ending ending = Ending::of(std::current_exception());
      const std::scoped_lock lock(mutex_);
      if (!first_ || (first_->reason == Reason::kFollowed && ending.reason != Reason::kFollowed)) {
        first_ = {ending.reason, ending.text, rank};
      }
    }
  }

  std::optional<Ending> first_failure() {
    const std::scoped_lock lock(mutex_);
    return first_;
  }

  void throw_failure(SignalWatch& signals) {
    signals.throw_if_interrupted();
    if (const std::optional<Ending> words = first_failure()) words->raise_verdict();
  }

  // A thread cannot be killed, so the process ends under it.
  [[noreturn]] void abandon(SignalWatch& signals) {
    int status = kRunFailed;
    try {
      throw_failure(signals);
    } catch (const std::runtime_error& error) {
      say(error.what());
      if (dynamic_cast<const InputError*>(&error) != nullptr) status = kBadInput;
    }
    std::_Exit(final_status(status));
  }

  Requests requests_;
  Pipe news_;
  std::atomic<int> running_ = 0;
  std::mutex mutex_;
  std::optional<Ending> first_;
  std::vector<std::jthread> threads_;
};

void launch_threads(const PreparedJob& prepared, const RunRequest& request, SignalWatch& signals) {
  LocalRanks local = LocalRanks::all(ranks_of(prepared.plan));
  static std::optional<StandardOutput> output;  // a restart could not claim it again
  if (request.to_stdout && !output) output.emplace();
  RankThreads ranks;
  for (int rank = 0; rank < local.count; ++rank) {
    ranks.start(prepared.job, {.options = {rank, local.master, request.out, request.overwrite,
                                           request.resume, output ? &output->stream() : nullptr},
                               .listener = local.listener ? local.listener.release() : -1,
                               .token = local.token,
                               .quiet = request.quiet});
  }
  ranks.wait(signals);
}

}  // namespace
}  // namespace sortie

int main(int argc, char** argv) {
  try {
    sortie::emulator::reset();
  } catch (const sortie::InputError& error) {
    sortie::say(error.what());
    return sortie::kBadInput;
  }
  return sortie::final_status(sortie::run_command_line(argc, argv, {}, sortie::launch_threads));
}
