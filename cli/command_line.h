#pragma once

#include <optional>
#include <string>

#include "cli/job_flags.h"

namespace sortie {

enum class Command { kPrint, kRun, kCarrier, kCheck, kGraph, kVerify, kDoctor };

// What a command line asks for.
struct Invocation {
  Command command = Command::kPrint;
  std::string text;  // for kPrint: the help or the version

  std::string job;
  FlagValues flags;
  std::optional<int> verbosity;

  std::string out;
  bool overwrite = false;
  bool quiet = false;
  std::optional<int> rank;
  std::string master;
  std::string format = "text";
  double tolerance = 1e-3;
};

// Throws InputError.
Invocation parse_command_line(int argc, const char* const* argv);

}  // namespace sortie
