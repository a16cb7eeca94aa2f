#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/file.h"

namespace sortie {

inline constexpr std::string_view kJobFile = "job.pbtxt";
inline constexpr std::string_view kMetricsFile = "metrics.jsonl";
inline constexpr std::string_view kModelFile = "model.safetensors";
inline constexpr std::string_view kOutputsFile = "outputs.safetensors";
inline constexpr std::string_view kTimingsFile = "timings.json";
inline constexpr std::string_view kTraceFile = "trace.json";
inline constexpr std::string_view kReportFile = "report.html";
inline constexpr std::string_view kCheckpointsFolder = "checkpoints";

// One run's sole claim on an output folder.
//
// Overwriting destroys nothing until the run has succeeded. An earlier job.pbtxt and the accounts
// of its run move aside to NAME.replaced-N, and an earlier result stays until the new one takes its
// place.
class OutputFolder {
 public:
  // Makes the folder, and changes nothing in it. Throws InputError if it is not to be had.
  OutputFolder(std::string path, bool overwrite);

  // Writes job.pbtxt, and starts metrics.jsonl with the earlier run's lines of the `steps_done`.
  // Throws RunError if a write fails.
  void begin(std::string_view job_text, int64_t steps_done);

  std::string path(std::string_view name) const;
  void append_metrics(std::string_view line);
  void sync_metrics() const { metrics_.sync(); }

  // Call once `result` is published. Removes what earlier runs wrote, except for the files in
  // `inputs`, and gives up the claim.
  void conclude(std::string_view result, const std::vector<std::string>& inputs);

  // Where a job.pbtxt that Sortie did not write has been moved, for good; else empty.
  const std::string& kept_job() const { return kept_job_; }

 private:
  void lock();
  void open_metrics(int64_t steps_done);
  std::string move_aside(std::string_view name) const;
  bool is_stale(const std::string& name, std::string_view result) const;

  std::string path_;
  bool overwrite_;
  File lock_;
  File metrics_;
  int64_t metrics_bytes_ = 0;
  std::string kept_job_;
};

}  // namespace sortie
