// A result gathers in a hidden folder, the stage, and then takes the place of the earlier one.
//
// Once the stage is complete, it gets the record that the output folder is to have. That commits
// it: from then on a kill only delays the result, as whoever locks the folder next installs it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sortie/folder_record.pb.h"

namespace sortie {

inline constexpr std::string_view kStageFolder = ".sortie-result";

// Adds the stage's files to `record`, which is the folder's. Earlier files that Sortie wrote become
// obsolete, unless they are among the job's `inputs`. Any other that is in the way is kept under a
// new name, and a returned warning says which.
std::vector<std::string> commit_stage(const std::string& folder, record::Folder record,
                                      const std::vector<std::string>& inputs);

bool has_committed_stage(const std::string& folder);

// Installs a committed stage, and removes any. At each moment the folder's weights are all old or
// all new. After a kill it may simply be called again. Throws RunError.
void settle_stage(const std::string& folder);

}  // namespace sortie
