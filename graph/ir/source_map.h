#pragma once

#include <string>
#include <unordered_map>

namespace sortie {

// Where each field of a job came from. A field is named by its path, with an index on every
// repeated field: "program.task[2].op[0].inputs[1]".
class SourceMap {
 public:
  explicit SourceMap(std::string file = "job") : file_(std::move(file)) {}

  void set_line(const std::string& field, int line);  // from 1
  // For a field, and all below it, that does not come from the file: "--pp", "model/config.json".
  void set_origin(const std::string& field, std::string origin);

  // "job.pbtxt:12" for the field or the nearest one around it. Without lines, as in a binary job,
  // "job.pb: program.task[2]".
  std::string where(const std::string& field) const;

  // Throws InputError("job.pbtxt:12: " + message).
  [[noreturn]] void fail(const std::string& field, const std::string& message) const;

 private:
  std::string file_;
  std::unordered_map<std::string, std::string> places_;
};

}  // namespace sortie
