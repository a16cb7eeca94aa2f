// The end of a training job: rank 0 asks the holders of the weights for one bounded piece after
// another, so no process ever has more of them than its own and a few MiB.
#pragma once

#include <functional>

#include "carrier/folder/model_folder.h"
#include "carrier/session/session.h"

namespace sortie {

// Session::leave(), during which rank 0 gets the whole model to `save`. Each rank calls it with its
// own inventory.
void leave_with_weights(Session& session, const plan::Plan& plan, const Inventory& inventory,
                        const std::function<void(const WeightSource&)>& save);

}  // namespace sortie
