// The flags that override a job's fields.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "graph/load/job_loader.h"

namespace sortie {

struct JobFlag {
  const char* name;
  const char* field;       // as SourceMap names it; a repeated one takes a comma list
  const char* value_name;  // empty for a switch, which also takes =true and =false
  const char* help;
};

std::span<const JobFlag> job_flags();

// Counts like --updater, where that is not given.
inline constexpr const char* kUpdaterVariable = "SORTIE_UPDATER";

// By flag name, as typed, so that the launcher can hand them on unchanged.
using FlagValues = std::map<std::string, std::string>;

// As a command line would give them.
std::vector<std::string> arguments_of(const FlagValues& flags);

// Folds the flags into the job, and moves its pins to the new number of stages. The builder judges
// the values, and blames the flag for a bad one. Throws InputError.
JobSource apply_flags(JobSource source, const FlagValues& values);

}  // namespace sortie
