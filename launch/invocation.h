#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/job_flags.h"
#include "launch/plan_options.h"

namespace sortie {

enum class Command {
  kPrint,
  kRun,
  kCarrier,
  kCheck,
  kGraph,
  kVerify,
  kGenerate,
  kSimulate,
  kExport,
  kPlan,
  kReport,
  kDoctor
};

// What a command line asks for.
struct Invocation {
  Command command = Command::kPrint;
  std::string text;  // for kPrint: the help or the version

  std::string
      job;  // or the checkpoint to export, or the model's folder, or the folder to report on
  std::vector<std::string> script_arguments;  // all that follows a script, which `job` then names
  FlagValues flags;
  std::optional<int> verbosity;

  std::string out;
  bool to_stdout = false;  // the weights
  bool no_save = false;    // no folder, also if the job trains
  bool overwrite = false;
  bool resume = false;
  bool quiet = false;
  std::optional<int> rank;
  std::string master;
  std::string format = "text";
  std::optional<std::string> costs;
  double tolerance = 1e-3;

  struct Prompt {
    std::string value;
    bool is_text = false;
  };
  std::vector<Prompt> prompts;
  PlanOptions plan;
};

void start_logging(const Invocation& asked);

}  // namespace sortie
