// What a checkpoint records of its job, and whether another job can go on from it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "carrier/job/prepare.h"
#include "sortie/checkpoint.pb.h"

namespace sortie {

// A manifest without a step or files. Reads a few rows of the data.
checkpoint::Manifest record_job(const PreparedJob& prepared);

// Adds the checksums of large data files, which are read while the run goes on. Waits for them
// unless they are huge. Any thread may call it. `working` is called often, and may throw.
void complete_record(const PreparedJob& prepared, checkpoint::Manifest& manifest,
                     const std::function<void()>& working);

// The first key, quoted, in which their models' configs differ. Empty if there is none that counts.
std::string difference_in_config(const checkpoint::Manifest& saved,
                                 const checkpoint::Manifest& now);

// Throws InputError, naming `folder`, if the job cannot continue the run that `saved` is from.
// Otherwise returns what people should know of the differences.
std::vector<std::string> compare_with_job(const checkpoint::Manifest& saved,
                                          const std::string& folder, const PreparedJob& prepared);

}  // namespace sortie
