// The remote updater's part of the Plan.
#pragma once

#include "sortie/job.pb.h"

namespace sortie {

// The dedicated servers that a job has beside its mesh, by its fields alone.
int servers_of(const Job& job);

}  // namespace sortie
