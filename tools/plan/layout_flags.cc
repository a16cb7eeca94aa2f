#include "tools/plan/layout_flags.h"

#include "base/text.h"
#include "graph/print/print.h"
#include "proto/views.h"

namespace sortie {

FlagValues flags_for(const JobLayout& layout, const Job& job) {
  FlagValues flags{{"--schedule", layout.schedule},
                   {"--micro-batches", std::to_string(layout.micro_batches)}};
  for (const Axis axis : kAxes) {
    if (!is_worth_naming(axis, layout.degrees) && !is_worth_naming(axis, degrees_of(job.mesh())))
      continue;
    flags["--" + std::string(name_of(axis))] = std::to_string(layout.degrees[axis]);
  }
  if (layout.chunks > 1 || job.schedule().chunks() > 1) {
    flags["--chunks"] = std::to_string(layout.chunks);
  }
  if (layout.recompute || job.recompute())
    flags["--recompute"] = layout.recompute ? "true" : "false";
  if (!layout.cuts.empty()) flags["--cuts"] = join(layout.cuts, ",");
  return flags;
}

}  // namespace sortie
