#include "cli/run_command.h"

#include <fmt/core.h>

#include <filesystem>
#include <memory>
#include <utility>

#include "base/text.h"
#include "carrier/control/network.h"
#include "carrier/host/devices.h"
#include "carrier/memory/budget.h"
#include "carrier/output/reporter.h"
#include "carrier/session/check_run.h"
#include "launch/restarts.h"
#include "launch/say.h"
#include "launch/script_launcher.h"
#include "launch/ssh/hosts_launcher.h"
#include "launch/standard_output.h"
#include "proto/views.h"

namespace sortie {
namespace {

// Those that are the same wherever a rank runs.
std::vector<std::string> switches(const Invocation& asked) {
  std::vector<std::string> flags = logging_flags(asked);
  if (asked.overwrite) flags.emplace_back("--overwrite");
  if (asked.resume) flags.emplace_back("--resume");
  if (asked.to_stdout) flags.emplace_back("--stdout");
  if (asked.quiet) flags.emplace_back("--quiet");
  return flags;
}

std::vector<std::string> carrier_flags(const Invocation& asked) {
  std::vector<std::string> flags = switches(asked);
  for (std::string& word : arguments_of(asked.flags)) flags.push_back(std::move(word));
  if (!asked.out.empty()) flags.insert(flags.end(), {"--out", asked.out});
  return flags;
}

void check_for_any_host(const Invocation& asked, const PreparedJob& prepared,
                        const Operators& operators) {
  const Job& job = prepared.job;
  if (asked.to_stdout) check_streamable(prepared);
  for (const char* flag : {"--trace", "--checkpoint-every", "--checkpoint-keep"}) {
    if (!asked.no_save || !asked.flags.contains(flag)) continue;
    throw InputError(
        fmt::format("{} needs a folder, and --no-save keeps none. Leave one out.", flag));
  }
  if (job.has_generation() && job.generation().prompt().empty()) {
    throw InputError("the job's generation has no prompt. Add one.");
  }
  check_output_folder(asked.out, may_reuse_folder(asked.out, asked.overwrite, asked.resume));
  check_run(prepared, {}, operators);
  if (!job.cluster().hosts().empty()) return check_hosts(job.cluster(), ranks_of(prepared.plan));
  if (!std::filesystem::is_regular_file(asked.job)) {
    throw InputError(
        printable(asked.job) +
        ": every rank reads the job, so it cannot come from a pipe. Save it to a file.");
  }
}

void check_this_host(const PreparedJob& prepared, const Operators& operators) {
  if (!prepared.job.cluster().hosts().empty()) return;
  check_local_ranks(prepared);
  if (prepared.job.cluster().has_nic()) address_of_interface(prepared.job.cluster().nic());
  check_local_devices(prepared.job, prepared.plan);
  check_local_memory(prepared, operators);
}

}  // namespace

PreparedJob prepare_invocation(JobSource source, const Invocation& asked,
                               const Operators& operators) {
  return prepare_run(std::move(source), {.out = asked.out, .resume = asked.resume}, operators);
}

void check_launch(const Invocation& asked, const PreparedJob& prepared,
                  const Operators& operators) {
  check_for_any_host(asked, prepared, operators);
  check_this_host(prepared, operators);
}

void check_without_launch(const Invocation& asked, const PreparedJob& prepared,
                          const Operators& operators) {
  check_for_any_host(asked, prepared, operators);
  if (prepared.job.has_memory() || mesh_of(prepared.plan).size() > kMostLocalRanks) return;
  try {
    check_this_host(prepared, operators);
    if (prepared.job.cluster().hosts().empty()) check_local_gpus(prepared.job, prepared.plan);
  } catch (const InputError& refusal) {
    throw InputError(fmt::format(
        "{}\nTo check the job for other hosts, give a rank's share of one with --memory.",
        refusal.what()));
  }
}

std::unique_ptr<FreshFolder> give_folder(Invocation& asked, const PreparedJob& prepared) {
  if (!asked.out.empty() || asked.no_save || asked.resume || !prepared.plan.has_optimizer())
    return nullptr;
  auto folder = std::make_unique<FreshFolder>(asked.job);
  asked.out = folder->path();
  if (!asked.quiet) say(fmt::format("the results go to {}.", printable(asked.out)));
  return folder;
}

void run_job_command(Invocation asked, const Operators& operators, Launcher launcher) {
  if (is_script(asked.job)) return run_script_command(asked);
  // First, before any operator can print.
  auto output = asked.to_stdout ? std::make_unique<StandardOutput>() : nullptr;
  if (output) output->check();
  const PreparedJob prepared =
      prepare_invocation(apply_flags(read_job(asked.job), asked.flags), asked, operators);
  const Cluster& cluster = prepared.job.cluster();
  // First, so that the threads that CUDA starts leave signals to it.
  SignalWatch signals(SignalWatch::Stop::kAfterTheStep);
  check_launch(asked, prepared, operators);
  const std::unique_ptr<FreshFolder> fresh = give_folder(asked, prepared);
  const auto attempt = [&](const Invocation& now) {
    if (cluster.hosts().empty()) {
      launcher(prepared, now.job, carrier_flags(now), signals);
    } else {
      launch_on_hosts(prepared, now, switches(now), signals);
    }
  };
  if (!output) return run_with_restarts(asked, cluster.max_restarts(), signals, nullptr, attempt);
  OutputRelay relay(std::move(output), asked.out);
  relay.pass_on([&] { run_with_restarts(asked, cluster.max_restarts(), signals, &relay, attempt); },
                signals);
}

void refuse_flags_of_run(const Invocation& asked) {
  for (const char* flag : {"--hosts", "--max-restarts"}) {
    if (asked.flags.contains(flag)) {
      throw InputError(
          fmt::format("{}: only `run` can do that. Leave it out, or use `run`.", flag));
    }
  }
}

std::vector<std::string> logging_flags(const Invocation& asked) {
  if (!asked.verbosity) return {};
  return {"--v", std::to_string(*asked.verbosity)};
}

}  // namespace sortie
