#pragma once

#include <functional>
#include <string>

#include "carrier/job/prepare.h"

namespace sortie {

using MemoryNeed = std::function<int64_t(const PreparedJob&)>;

// A sentence with flags that bring `need` down to `limit`. It finds them by planning the job with
// them, so they are ones that the job accepts.
std::string advise_on_memory(const PreparedJob& prepared, const Operators& operators,
                             const MemoryNeed& need, int64_t limit);

}  // namespace sortie
