#include "tools/plan/layout_flags.h"

#include "base/text.h"

namespace sortie {

FlagValues flags_for(const JobLayout& layout, const Job& job) {
  FlagValues flags{{"--dp", std::to_string(layout.dp)},
                   {"--pp", std::to_string(layout.pp)},
                   {"--mp", std::to_string(layout.mp)},
                   {"--schedule", layout.schedule},
                   {"--micro-batches", std::to_string(layout.micro_batches)}};
  if (layout.sharding > 1 || job.mesh().sharding() > 1) {
    flags["--sharding"] = std::to_string(layout.sharding);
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
