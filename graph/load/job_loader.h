#pragma once

#include <string>

#include "graph/ir/source_map.h"
#include "sortie/job.pb.h"

namespace sortie {

struct JobSource {
  Job job;
  SourceMap map;
};

// Reads a job in text, JSON or binary form, and makes its paths absolute. Checks only that it is a
// sortie.Job of a known version. Throws InputError with the file, line and cause.
JobSource read_job(const std::string& path);

// Text that reads back as the same job.
std::string job_to_text(const Job& job);

}  // namespace sortie
