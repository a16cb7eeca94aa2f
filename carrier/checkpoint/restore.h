#pragma once

#include <functional>
#include <string>

#include "carrier/checkpoint/site.h"
#include "carrier/job/prepare.h"
#include "sortie/checkpoint.pb.h"

namespace sortie {

struct Holder;

// Loads the newest checkpoint that is sound on all ranks, and returns its manifest. Rank 0 must
// see at least one. All ranks call it. Changes no file. Throws InputError if none is sound, or if
// the job cannot go on from the newest that is.
checkpoint::Manifest restore_checkpoint(Site& site, const PreparedJob& prepared, const Holder& rank,
                                        const std::function<void(const std::string&)>& warn);

}  // namespace sortie
