#include <google/protobuf/stubs/logging.h>

#include "graph/loader/job_assembler.h"
#include "graph/loader/job_forms.h"
#include "graph/loader/text_file.h"

namespace sortie {

JobSource read_binary_job(const std::string& bytes, const std::string& path) {
  JobSource source{{}, SourceMap(path)};
  const google::protobuf::LogSilencer silence;  // protobuf would log a string that is not UTF-8
  const bool parsed = source.job.ParseFromString(bytes);
  const bool has_unknown = !Job::GetReflection()->GetUnknownFields(source.job).empty();
  if ((!parsed || has_unknown) && !looks_binary(bytes)) {
    source.map.fail("",
                    "this file holds text, but its extension means a binary job. Rename it to "
                    "end in .pbtxt or .json.");
  }
  if (!parsed) {
    source.map.fail("",
                    "this is not a sortie.Job in binary form: it is cut short, damaged, or another "
                    "kind of file.");
  }
  if (const auto cause =
          source.job.has_version() ? version_problem(source.job.version()) : std::nullopt) {
    source.map.fail("", *cause);
  }
  return source;
}

}  // namespace sortie
