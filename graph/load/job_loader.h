#pragma once

#include <string>
#include <vector>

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

// A path in a job.
struct JobPath {
  enum class Use { kData, kValidation, kWeights, kModel, kSchedule };
  Use use;
  std::string* path;
  std::string field = {};  // as SourceMap names it
};

std::vector<JobPath> paths_in(Job& job);

// Text that reads back as the same job.
std::string job_to_text(const Job& job);

}  // namespace sortie
