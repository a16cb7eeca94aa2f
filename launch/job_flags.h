// The flags that override a job's fields.
#pragma once

#include "graph/load/job_loader.h"
#include "launch/flags.h"

namespace sortie {

// Those whose field starts with `prefix`. A repeated field takes a comma list.
Flags job_flags(std::string_view prefix = "");
// Those whose field starts with none of the `prefixes`.
Flags job_flags_but(std::initializer_list<std::string_view> prefixes);

// Counts like --updater, where that is not given.
inline constexpr const char* kUpdaterVariable = "SORTIE_UPDATER";

// Folds the flags into the job, and moves its pins to the new number of stages. The builder judges
// the values, and blames the flag for a bad one. Throws InputError.
JobSource apply_flags(JobSource source, const FlagValues& values);

}  // namespace sortie
