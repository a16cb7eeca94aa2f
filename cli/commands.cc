// sortie::main, and what each command does.
#include "cli/commands.h"

#include <fmt/core.h>
#include <glog/logging.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/text.h"
#include "carrier/devices.h"
#include "carrier/memory/budget.h"
#include "carrier/output/reporter.h"
#include "cli/carrier_command.h"
#include "cli/command_line.h"
#include "cli/doctor.h"
#include "cli/exit_status.h"
#include "cli/export_command.h"
#include "cli/generate.h"
#include "cli/plan/plan.h"
#include "cli/rank_environment.h"
#include "cli/report/report.h"
#include "cli/simulate.h"
#include "cli/verify.h"
#include "graph/print/print.h"
#include "proto/views.h"
#include "sortie/sortie.h"

namespace sortie {
namespace {

constexpr int kMostRanksExplained = 64;

struct GraphFormat {
  const char* name;
  std::string (*print)(const plan::Plan&);
};

constexpr auto kGraphFormats = std::to_array<GraphFormat>(
    {{"text", plan_to_text}, {"dot", plan_to_dot}, {"json", plan_to_json}});

void print(std::string text) {
  if (!text.ends_with('\n')) text += '\n';
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

void start_logging(const Invocation& asked) {
  FLAGS_logtostderr = true;
  if (asked.verbosity) FLAGS_v = *asked.verbosity;
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("sortie");
}

JobSource job_of(const Invocation& asked) {
  return apply_flags(read_job(asked.job), asked.flags);
}

std::vector<std::string> logging_flags(const Invocation& asked) {
  if (!asked.verbosity) return {};
  return {"--v", std::to_string(*asked.verbosity)};
}

std::vector<std::string> carrier_flags(const Invocation& asked) {
  std::vector<std::string> flags = logging_flags(asked);
  for (const auto& [name, value] : asked.flags) {
    // A switch takes its value only after "=", and nothing may follow "=" if it is empty.
    if (value.empty()) {
      flags.insert(flags.end(), {name, value});
    } else {
      flags.push_back(name + '=' + value);
    }
  }
  if (!asked.out.empty()) flags.insert(flags.end(), {"--out", asked.out});
  if (asked.overwrite) flags.emplace_back("--overwrite");
  if (asked.resume) flags.emplace_back("--resume");
  if (asked.quiet) flags.emplace_back("--quiet");
  return flags;
}

void run(const Invocation& asked, const Operators& operators, Launcher launcher) {
  const PreparedJob prepared = prepare_job(job_of(asked), operators);
  if (!std::filesystem::is_regular_file(asked.job)) {
    throw InputError(
        printable(asked.job) +
        ": every rank reads the job, so it cannot come from a pipe. Save it to a file.");
  }
  check_local_ranks(prepared);
  check_output_folder(asked.out, may_reuse_folder(asked.out, asked.overwrite, asked.resume));
  // First, so that the threads that CUDA starts leave signals to it.
  SignalWatch signals(SignalWatch::Stop::kAfterTheStep);
  check_local_devices(prepared.job, prepared.plan);
  check_local_memory(prepared, operators);
  launcher(prepared, asked.job, carrier_flags(asked), signals);
}

void explain_ranks(const plan::Plan& plan) {
  if (!VLOG_IS_ON(3)) return;
  const int ranks = mesh_of(plan).size();
  for (int rank = 0; rank < std::min(ranks, kMostRanksExplained); ++rank) {
    for (const std::string& line : explain_rank(plan, rank)) VLOG(3) << line;
  }
  VLOG_IF(3, ranks > kMostRanksExplained)
      << "only the first " << kMostRanksExplained << " of " << ranks << " ranks are shown";
}

void check(const Invocation& asked, const Operators& operators) {
  const PreparedJob prepared = prepare_job(job_of(asked), operators);
  explain_ranks(prepared.plan);
  print(plan_summary(prepared.plan) + describe_memory(prepared, operators));
  check_stated_memory(prepared, operators);
}

void graph(const Invocation& asked, const Operators& operators) {
  std::vector<std::string> names(kGraphFormats.size());
  std::ranges::transform(kGraphFormats, names.begin(), &GraphFormat::name);
  const auto name = std::ranges::find(names, asked.format);
  if (name == names.end()) {
    throw InputError(fmt::format("--format: there is no format {}.{}", quote(asked.format),
                                 suggest(asked.format, names)));
  }
  const PreparedJob prepared = prepare_job(job_of(asked), operators);
  explain_ranks(prepared.plan);
  print(kGraphFormats.at(name - names.begin()).print(prepared.plan));
}

void verify(const Invocation& asked, const Operators& operators, Launcher launcher) {
  print(verify_job(job_of(asked),
                   {.tolerance = asked.tolerance,
                    .all_steps = asked.flags.contains("--steps"),
                    .carrier_flags = logging_flags(asked),
                    .launcher = launcher},
                   operators));
}

void perform(const Invocation& asked, const Operators& operators, Launcher launcher,
             Farewell& farewell) {
  switch (asked.command) {
    case Command::kPrint:
      return print(asked.text);
    case Command::kRun:
      return run(asked, operators, launcher);
    case Command::kCarrier:
      return run_carrier_command(asked, operators, farewell);
    case Command::kCheck:
      return check(asked, operators);
    case Command::kGraph:
      return graph(asked, operators);
    case Command::kVerify:
      return verify(asked, operators, launcher);
    case Command::kGenerate:
      return generate(asked, logging_flags(asked), operators, launcher);
    case Command::kExport:
      return run_export_command(asked);
    case Command::kSimulate:
      return print(
          simulate_schedule({asked.job, asked.flags, asked.costs, asked.format}, operators));
    case Command::kPlan:
      return print(plan_job(read_job(asked.job), asked.flags, asked.plan, operators, launcher));
    case Command::kReport:
      return print(printable(write_report(asked.job, asked.out, operators)));
    case Command::kDoctor:
      return run_doctor(print);
  }
}

}  // namespace

int main(int argc, char** argv, const Operators& operators) {
  return run_command_line(argc, argv, operators, launch);
}

int run_command_line(int argc, char** argv, const Operators& operators, Launcher launcher) {
  Farewell farewell;
  try {
    const Invocation asked = parse_command_line(argc, argv);
    if (asked.command == Command::kCarrier) {
      farewell.address_to(take_descriptor(kLastWordsVariable), asked.rank.value_or(0));
    }
    start_logging(asked);
    perform(asked, operators, launcher, farewell);
    return kSuccess;
  } catch (const std::exception&) {
    return farewell.bid(std::current_exception());
  }
}

}  // namespace sortie
