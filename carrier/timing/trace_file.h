#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "carrier/timing/job_step.h"
#include "runtime/io/file.h"

namespace sortie {

// All ranks' timed steps in Chrome's trace format, which Perfetto reads. It stops growing at
// kMostTraceEvents. Its methods throw RunError.
class TraceFile {
 public:
  TraceFile(const plan::Plan& plan, const std::string& path);

  void add(const JobStep& step);
  // Without this call, it leaves no file.
  void publish();

 private:
  void add_slices(int rank, const RankStep& step, int64_t number);
  void add_arrows(int rank, const JobStep& step);
  void slice(int rank, const std::string& name, const char* category, int64_t begin, int64_t end,
             const std::string& args);
  void event(const std::string& fields);
  std::string place(int rank, int64_t time) const;
  void write();

  const plan::Plan& plan_;
  StagedFile file_;
  std::string pending_;
  int64_t written_ = 0;
  int64_t events_ = 0;
  int64_t arrows_ = 0;
  int64_t steps_ = 0;
  int64_t origin_ = 0;
  int64_t events_per_step_ = 0;
  bool cut_short_ = false;
  std::vector<int64_t> ends_;  // by rank: of its latest step
};

}  // namespace sortie
