// Notes which stages hold each parameter, and whether it is trained.
#include <set>
#include <vector>

#include "graph/passes/build.h"

namespace sortie {

void find_holders(Build& build) {
  plan::Plan& plan = build.plan;
  std::vector<std::set<int>> stages(plan.params_size());
  for (const plan::Graph& graph : plan.graphs()) {
    for (const plan::Storage& storage : graph.storages()) {
      if (!storage.has_param()) continue;
      stages[storage.param()].insert(storage.stage());
      if (storage.region() == plan::Storage::GRADIENTS) {
        plan.mutable_params(storage.param())->set_trained(true);
      }
    }
  }
  for (int id = 0; id < plan.params_size(); ++id) {
    if (stages[id].empty()) stages[id].insert(0);  // unused, but it is saved with the rest
    plan.mutable_params(id)->mutable_stages()->Assign(stages[id].begin(), stages[id].end());
  }
}

}  // namespace sortie
