#pragma once

#include <chrono>
#include <string>

#include "carrier/folder/metrics.h"
#include "carrier/folder/output_folder.h"
#include "carrier/timing/time_account.h"

namespace sortie {

// Rank 0's output folder for a chain: its metrics, timings and trace. The script saves the model.
class ChainAccount {
 public:
  ChainAccount(const PreparedJob& prepared, const std::string& folder, bool overwrite,
               int64_t steps_done);

  // Fills in `step_ms`, as the time since the step before.
  void step_ended(StepMetrics metrics);
  // A serialized wire::Result. Called from one thread at a time, beside the call above.
  void take_result(const std::string& result);
  // Returns the summary of the timings, if there is one.
  std::string finish();

 private:
  PreparedJob shown_;
  OutputFolder folder_;
  TimeAccount times_;
  std::string line_;
  std::chrono::steady_clock::time_point previous_end_ = std::chrono::steady_clock::now();
};

}  // namespace sortie
