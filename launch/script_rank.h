// What a Python script learns from the launcher that started it as a rank.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "carrier/session/setup.h"
#include "launch/farewell.h"
#include "launch/request.h"

namespace sortie {

inline constexpr const char* kScriptFlagsVariable = "SORTIE_SCRIPT_FLAGS";

std::string encode_script_flags(const FlagValues& flags);
// Set if `sortie run` started this script.
std::optional<FlagValues> script_flags();

// Removes them from the job, which has no optimizer to go with them. Throws InputError.
Checkpoint take_checkpoint_settings(JobSource& source);

// What one Pipeline is asked to do.
struct ScriptJob : RunRequest {
  JobSource source;
  Checkpoint checkpoint;
};

// It takes the descriptors that `run` hands down, so a process has one.
class ScriptRank {
 public:
  ScriptRank();

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }
  Requests& requests() { return requests_; }

  // `stated` is the script's own settings, which the launcher's flags override. Whichever of dp and
  // pp is left open takes the remaining ranks. Throws InputError.
  ScriptJob job_for(FlagValues stated) const;

  // For joining the other ranks, which a process with any does once.
  ControlOptions control_options(const Job& job);

  // Tells `run` why the script is about to end. False if `run` did not start it.
  bool send_last_words(Ending::Reason reason, const std::string& text,
                       const std::string& traceback) const;

 private:
  int world_size_;
  int rank_;
  int listener_;
  Farewell farewell_;
  Requests requests_;
};

}  // namespace sortie
