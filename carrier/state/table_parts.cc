#include "carrier/state/table_parts.h"

#include <algorithm>
#include <string>

#include "carrier/checkpoint/job_record.h"
#include "carrier/checkpoint/manifest.h"
#include "proto/views.h"
#include "runtime/tables/table_store.h"

namespace sortie {
namespace {

using Version = TableStore::Version;

Placement placement_of(const plan::Plan& plan, const plan::Tables::Part& part) {
  const plan::Param& param = plan.params(part.param());
  if (param.sparse()) {
    return Placement::of(Range{part.first() * param.shape(1), part.size() * param.shape(1)});
  }
  return Placement::of(shard_of(param, plan.mesh().mp(), part.mp()))
      .part({part.first(), part.size()});
}

}  // namespace

std::vector<Holding> table_holdings(const plan::Plan& plan, const TableStore& store) {
  std::vector<Holding> holdings;
  const std::vector<std::string> states = state_slots(plan.optimizer());
  const auto add = [&](const plan::Tables::Part& part, const TableStore::Slots& slots,
                       const TableShard* table) {
    const Placement placement = placement_of(plan, part);
    const auto add_slot = [&](const std::string& slot, float* values) {
      if (values == nullptr || placement.elements == 0) return;
      holdings.push_back({plan.params(part.param()).name(), slot, placement, values, true, table});
    };
    add_slot(kWeightSlot, slots.weights);
    add_slot(kAverageSlot, slots.average);
    for (size_t i = 0; i < states.size(); ++i) add_slot(states[i], slots.state.at(i));
  };
  for (const TableStore::Dense& dense : store.dense()) add(dense.part, dense.slots, nullptr);
  for (const TableStore::Rows& rows : store.rows()) add(rows.part, rows.slots(), rows.shard.get());
  return holdings;
}

std::vector<WeightPart> table_weight_parts(const plan::Plan& plan, const TableStore& store) {
  std::vector<WeightPart> parts;
  for (const TableStore::Dense& dense : store.dense()) {
    parts.push_back(
        {dense.part.param(), placement_of(plan, dense.part),
         [values = dense.values(Version::kAveraged)](int64_t first, std::span<float> out) {
           std::copy_n(values + first, out.size(), out.data());
         }});
  }
  for (const TableStore::Rows& rows : store.rows()) {
    if (rows.shard->width() == 0) continue;
    parts.push_back(
        {rows.part.param(), placement_of(plan, rows.part),
         [&shard = *rows.shard](int64_t first, std::span<float> out) {
           shard.read_elements({first, std::ssize(out)}, Version::kAveraged, out.data());
         }});
  }
  return parts;
}

}  // namespace sortie
