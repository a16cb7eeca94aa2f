// sortie::main, and what each command does.
#include "cli/commands.h"

#include <fmt/core.h>
#include <glog/logging.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "carrier/memory/budget.h"
#include "cli/carrier_command.h"
#include "cli/command_line.h"
#include "cli/export_command.h"
#include "cli/generate.h"
#include "cli/run_command.h"
#include "graph/print/print.h"
#include "launch/exit_status.h"
#include "launch/rank_environment.h"
#include "launch/say.h"
#include "launch/ssh/agent.h"
#include "proto/views.h"
#include "sortie/sortie.h"
#include "tools/doctor/doctor.h"
#include "tools/plan/plan.h"
#include "tools/report/report.h"
#include "tools/simulate/simulate.h"
#include "tools/verify/verify.h"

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

JobSource job_of(const Invocation& asked) {
  return apply_flags(read_job(asked.job), asked.flags);
}

void explain_ranks(const plan::Plan& plan) {
  if (!VLOG_IS_ON(3)) return;
  const int ranks = ranks_of(plan);
  for (int rank = 0; rank < std::min(ranks, kMostRanksExplained); ++rank) {
    for (const std::string& line : explain_rank(plan, rank)) VLOG(3) << line;
  }
  VLOG_IF(3, ranks > kMostRanksExplained)
      << "only the first " << kMostRanksExplained << " of " << ranks << " ranks are shown";
}

PreparedJob prepare_and_explain(const Invocation& asked, const Operators& operators) {
  PreparedJob prepared = prepare_job(job_of(asked), operators);
  explain_ranks(prepared.plan);
  if (const auto warning = schedule_warning(prepared.plan, prepared.job.schedule().name())) {
    say("warning: " + *warning);
  }
  for (const std::string& warning : sparse_warnings(prepared.plan)) say("warning: " + warning);
  return prepared;
}

void check(const Invocation& asked, const Operators& operators) {
  const PreparedJob prepared = prepare_and_explain(asked, operators);
  print(plan_summary(prepared.plan) + describe_memory(prepared, operators));
  check_without_launch(asked, prepared, operators);
}

void graph(const Invocation& asked, const Operators& operators) {
  std::vector<std::string> names(kGraphFormats.size());
  std::ranges::transform(kGraphFormats, names.begin(), &GraphFormat::name);
  const auto name = std::ranges::find(names, asked.format);
  if (name == names.end()) {
    throw InputError(fmt::format("--format: there is no format {}.{}", quote(asked.format),
                                 suggest(asked.format, names)));
  }
  const PreparedJob prepared = prepare_and_explain(asked, operators);
  print(kGraphFormats.at(name - names.begin()).print(prepared.plan));
}

void verify(const Invocation& asked, const Operators& operators, Launcher launcher) {
  refuse_flags_of_run(asked);
  print(verify_job(job_of(asked),
                   {.tolerance = asked.tolerance,
                    .all_steps = asked.flags.contains("--steps"),
                    .carrier_flags = logging_flags(asked),
                    .launcher = launcher},
                   operators));
}

void perform(const Invocation& asked, const Operators& operators, Launcher launcher,
             Farewell& farewell, const HostMemoryObserver& on_host_memory) {
  switch (asked.command) {
    case Command::kPrint:
      return print(asked.text);
    case Command::kRun:
      return run_job_command(asked, operators, launcher);
    case Command::kCarrier:
      return run_carrier_command(asked, operators, farewell, on_host_memory);
    case Command::kCheck:
      return check(asked, operators);
    case Command::kGraph:
      return graph(asked, operators);
    case Command::kVerify:
      return verify(asked, operators, launcher);
    case Command::kGenerate:
      refuse_flags_of_run(asked);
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

int run_command_line(int argc, char** argv, const Operators& operators, Launcher launcher,
                     const HostMemoryObserver& on_host_memory) {
  Farewell farewell;
  try {
    if (argc == 2 && argv[1] == kAgentWord) {
      run_agent();
      return kSuccess;
    }
    const Invocation asked = parse_command_line(argc, argv);
    if (asked.command == Command::kCarrier) {
      farewell.address_to(take_descriptor(kLastWordsVariable), asked.rank.value_or(0));
    }
    start_logging(asked);
    perform(asked, operators, launcher, farewell, on_host_memory);
    return kSuccess;
  } catch (const std::exception&) {
    return farewell.bid(std::current_exception());
  }
}

}  // namespace sortie
