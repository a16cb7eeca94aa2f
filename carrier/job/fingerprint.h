#pragma once

#include <map>
#include <string>

#include "carrier/job/prepare.h"

namespace sortie {

// What all ranks of a job must agree on, by the names that a refusal uses: each field of the
// job, the plan, and if `read_files`, their contents. Hosts may differ in where they keep
// files, in their threads, in timeouts, and in how they reach each other.
std::map<std::string, std::string> fingerprint(const PreparedJob& prepared, bool read_files);

}  // namespace sortie
