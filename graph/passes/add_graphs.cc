#include "graph/passes/build.h"

namespace sortie {

// The job's own graph, and validation's if it has one.
void add_graphs(Build& build) {
  const bool trains = build.job.has_optimizer();
  build.graphs.push_back({.name = trains ? "training" : "forward",
                          .training = trains,
                          .program = std::move(build.program)});
  if (!build.job.has_validation()) return;
  build.graphs.push_back({.name = "validation", .program = build.graphs[0].program});
}

}  // namespace sortie
