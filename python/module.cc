#include "python/areas.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro declares it
NB_MODULE(_native, module) {
  using namespace sortie::python;
  module.attr("__version__") = SORTIE_VERSION;
  bind_errors(module);
  bind_arrays(module);
  bind_chain(module);
  bind_jobs(module);
  bind_runs(module);
}
