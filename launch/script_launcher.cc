#include "launch/script_launcher.h"

#include <fmt/core.h>

#include <csignal>
#include <filesystem>

#include "base/text.h"
#include "carrier/host/cores.h"
#include "carrier/output/reporter.h"
#include "graph/passes/settings.h"
#include "launch/launcher.h"
#include "launch/rank_environment.h"
#include "launch/script_rank.h"
#include "launch/supervisor.h"

namespace sortie {
namespace {

void check_request(const Invocation& asked) {
  const auto refuse = [](const char* flag, const char* advice) {
    throw InputError(fmt::format("{}: `run` cannot do that for a script. {}", flag, advice));
  };
  if (asked.flags.contains("--hosts")) refuse("--hosts", "Start it with torchrun or srun.");
  if (asked.flags.contains("--max-restarts")) refuse("--max-restarts", "Start it with torchrun.");
  if (asked.to_stdout) refuse("--stdout", "Have the script write its own weights.");
  if (std::error_code ignored; !std::filesystem::is_regular_file(asked.job, ignored)) {
    throw InputError(printable(asked.job) + ": there is no such script.");
  }
  check_output_folder(asked.out, asked.overwrite || asked.resume);
}

int count_ranks(const JobSource& source) {
  const Coordinates degrees = read_settings(source.job, source.map).degrees;
  const int ranks = RankMesh(degrees).size();
  if (ranks <= kMostLocalRanks) return ranks;
  throw InputError(fmt::format("the mesh {} has {} ranks, and one host starts at most {}.",
                               to_string(degrees), ranks, kMostLocalRanks));
}

FlagValues flags_for_ranks(const Invocation& asked) {
  FlagValues flags = asked.flags;
  if (!asked.out.empty()) flags["--out"] = asked.out;
  if (asked.overwrite) flags["--overwrite"] = "true";
  if (asked.no_save) flags["--no-save"] = "true";
  if (asked.resume) flags["--resume"] = "true";
  if (asked.quiet) flags["--quiet"] = "true";
  if (asked.verbosity) flags["--v"] = std::to_string(*asked.verbosity);
  return flags;
}

// With the variables that torchrun sets, which scripts and their libraries read.
ChildCommand common_command(const Invocation& asked, const Job& job, int ranks) {
  const std::string python = variable_text("SORTIE_PYTHON");
  ChildCommand command = ChildCommand::of({python.empty() ? "python3" : python, "-u", asked.job});
  command.arguments.insert(command.arguments.end(), asked.script_arguments.begin(),
                           asked.script_arguments.end());
  command.set_variable(kScriptFlagsVariable, encode_script_flags(flags_for_ranks(asked)));
  command.set_variable(kTokenVariable, fresh_token());
  command.set_variable("WORLD_SIZE", std::to_string(ranks));
  command.set_variable("LOCAL_WORLD_SIZE", std::to_string(ranks));
  command.set_variable("TORCHELASTIC_USE_AGENT_STORE", "False");
  // Else each rank would take a thread for every core, whatever the CPU quota.
  if (job.has_threads() || variable_text("OMP_NUM_THREADS").empty()) {
    command.set_variable(
        "OMP_NUM_THREADS",
        std::to_string(job.has_threads() ? job.threads() : default_threads(ranks)));
  }
  // A Pipeline takes no request for a report, and the signal would kill it.
  command.held_signals = {SIGQUIT};
  return command;
}

}  // namespace

bool is_script(std::string_view word) {
  return word.ends_with(".py") && !word.starts_with('-');
}

void run_script_command(const Invocation& asked) {
  check_request(asked);
  JobSource source = apply_flags({Job(), SourceMap()}, asked.flags);
  take_checkpoint_settings(source);
  const int ranks = count_ranks(source);
  ChildCommand common = common_command(asked, source.job, ranks);
  Socket listener;
  if (ranks > 1) {
    listener = listen_on_loopback();
    common.set_variable("MASTER_ADDR", listener.local_endpoint().host);
    common.set_variable("SORTIE_MASTER", listener.local_endpoint().text());
    // Another free port, so that the script may start torch.distributed too.
    common.set_variable("MASTER_PORT", std::to_string(listen_on_loopback().local_endpoint().port));
  }

  SignalWatch signals(SignalWatch::Stop::kAfterTheStep);
  Supervisor supervisor(signals, heartbeat_timeout(source.job), 0);
  common.hand_down(kLastWordsVariable, supervisor.last_words_pipe());
  for (int rank = 0; rank < ranks && !signals.interrupted(); ++rank) {
    ChildCommand command = common;
    command.set_variable("RANK", std::to_string(rank));
    command.set_variable("LOCAL_RANK", std::to_string(rank));
    if (listener) command.hand_down(kListenerVariable, listener.fd());
    supervisor.start(command);
    listener = Socket();  // rank 0 has it now
  }
  try {
    supervisor.wait();
  } catch (const RunError& error) {
    // That is how ranks are asked to stop, and only an open Pipeline listens.
    const bool unheard = std::string_view(error.what()).ends_with(describe_end(SIGUSR1));
    if (!unheard || !signals.stop_requested()) throw;
    throw RunError("stopped on request, while the script had no Pipeline open.");
  }
  signals.throw_if_interrupted();
}

}  // namespace sortie
