// One reader for each form of a job. `path` is for errors and the SourceMap. All throw InputError.
#pragma once

#include <string>
#include <string_view>

#include "graph/load/job_loader.h"

namespace sortie {

JobSource read_text_job(std::string_view text, const std::string& path);
JobSource read_json_job(std::string_view text, const std::string& path);
JobSource read_binary_job(const std::string& bytes, const std::string& path);

}  // namespace sortie
