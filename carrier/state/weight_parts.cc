#include "carrier/state/weight_parts.h"

#include <algorithm>

#include "proto/views.h"
#include "runtime/exec/rank_state.h"
#include "runtime/tables/table_shard.h"

namespace sortie {

WeightPart part_on_device(const RankState& rank, int param, const Placement& placement,
                          const float* values) {
  return {param, placement, [&device = rank.device, values](int64_t first, std::span<float> out) {
            const DeviceMemory staging =
                device.shares_host_memory() ? nullptr : device.allocate_staging(out.size_bytes());
            void* const to = staging ? static_cast<void*>(staging.get()) : out.data();
            device.download(to, values + first, out.size_bytes());
            synchronize(device);
            if (staging) std::copy_n(static_cast<const float*>(to), out.size(), out.data());
          }};
}

std::vector<WeightPart> weight_parts(const RankState& rank) {
  std::vector<WeightPart> parts;
  if (replica_of(rank.plan, rank.at) != 0) return parts;
  for (const Parameters::Held& held : rank.parameters.held()) {
    if (!held.owned || held.elements.size == 0) continue;
    if (rank.plan.has_tables() && rank.plan.params(held.param).trained()) continue;
    const Placement placement = Placement::of(held.shard);
    if (!held.table) {
      parts.push_back(part_on_device(rank, held.param, placement,
                                     rank.parameters.final_weights_of(held.param)));
      continue;
    }
    parts.push_back({held.param, placement, [&held](int64_t first, std::span<float> out) {
                       held.table->read_elements({first, std::ssize(out)},
                                                 TableShard::Version::kAveraged, out.data());
                     }});
  }
  return parts;
}

}  // namespace sortie
