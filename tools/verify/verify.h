#pragma once

#include <string>
#include <vector>

#include "graph/load/job_loader.h"
#include "launch/launcher.h"
#include "sortie/operator.h"

namespace sortie {

struct VerifyOptions {
  double tolerance = 0;
  bool all_steps = false;                  // otherwise only the first few
  std::vector<std::string> carrier_flags;  // none that shape the job
  Launcher launcher = launch;
};

// Runs the job on its mesh and on one rank. Returns a line that says what matched. Throws RunError
// that names the first difference.
std::string verify_job(JobSource source, const VerifyOptions& options, const Operators& operators);

}  // namespace sortie
