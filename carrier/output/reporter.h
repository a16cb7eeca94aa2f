#pragma once

#include <iosfwd>
#include <memory>
#include <string>

#include "carrier/job/prepare.h"
#include "carrier/output/metrics.h"
#include "carrier/state/weight_parts.h"

namespace sortie {

class OutputFolder;
namespace record {
class FinishedRun;
}

// Throws InputError unless a run may write to `folder`: it is new or empty, or `overwrite` is set.
// Changes nothing.
void check_output_folder(const std::string& folder, bool overwrite);

// What `overwrite` is for that check and for a Reporter: resuming takes a folder that a run has
// written to, and no other. Throws InputError if there is no folder to resume.
bool may_reuse_folder(const std::string& folder, bool overwrite, bool resume);

// Throws InputError unless the job has weights to write to a stream.
void check_streamable(const PreparedJob& prepared);
// Throws InputError if the job's result could not be saved.
void check_result(const PreparedJob& prepared);

// Rank 0's account of a run: the output folder, and progress on standard error.
class Reporter {
 public:
  // With an empty `folder` it writes no files. Touches nothing until start(). `prepared` must
  // outlive it. When `quiet`, it prints only warnings.
  Reporter(const PreparedJob& prepared, std::string folder, bool overwrite, bool quiet,
           std::ostream* weights_out = nullptr);
  // Unless finish() ran, leaves metrics.jsonl and job.pbtxt, and no partial file.
  ~Reporter();

  // Takes the folder for this run alone, and changes nothing in it. start() implies it.
  // Returns null if the run has none.
  const OutputFolder* claim();
  // About what the trained model will take of its disk.
  int64_t model_bytes() const;
  // Writes job.pbtxt. A resumed run keeps the metrics of its `steps_done`. Called before any of the
  // following but note() and warn().
  void start(int64_t steps_done = 0);
  void step_ended(const StepMetrics& metrics);
  // What the folder's record is to say of the run, once its result is in place.
  void steps_ended(const record::FinishedRun& run);
  void note(const std::string& message);
  void warn(const std::string& message);
  // A serialized wire::Result. Called from one thread at a time, beside the calls above.
  void take_result(const std::string& result);
  // Publishes outputs.safetensors, or a trained job's `weights`, and says where they are. The
  // stream gets them once the folder is complete, or has failed.
  void finish(const WeightSource& weights = nullptr);
  // Instead of start() and all that follows, if the folder has the result. The stream gets it from
  // there.
  void finish_again();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sortie
