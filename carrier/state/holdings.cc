#include "carrier/state/holdings.h"

#include <algorithm>

#include "base/ranges.h"
#include "carrier/checkpoint/delays.h"
#include "carrier/checkpoint/job_record.h"
#include "carrier/checkpoint/manifest.h"
#include "carrier/state/table_parts.h"
#include "proto/views.h"
#include "runtime/exec/rank_state.h"
#include "runtime/tables/table_store.h"

namespace sortie {
namespace {

using Copies = Parameters::Copies;

// By who has the same numbers.
struct Holdings {
  std::vector<Holding> of_all_replicas;
  std::vector<Holding> along_dp;  // the state that sharding divides
};

Holdings find_holdings(const RankState& rank, Copies copies) {
  Holdings found;
  const std::vector<std::string> slots = state_slots(rank.plan.optimizer());
  for (const Parameters::Held& held : rank.parameters.held()) {
    if (held.elements.size == 0 || (!held.owned && copies == Copies::kOwned)) continue;
    if (rank.plan.has_tables() && rank.plan.params(held.param).trained()) continue;
    const std::string& name = rank.plan.params(held.param).name();
    const Placement shard = Placement::of(held.shard);
    const TableShard* const table = held.table.get();
    const bool is_table = table != nullptr;
    found.of_all_replicas.push_back({name, kWeightSlot, shard, held.weights, is_table, table});
    if (held.average != nullptr) {
      found.of_all_replicas.push_back({name, kAverageSlot, shard, held.average, is_table, table});
    }
    for (size_t i = 0; i < slots.size() && held.updated.size > 0; ++i) {
      (is_table ? found.of_all_replicas : found.along_dp)
          .push_back({name, slots[i], shard.part(held.updated), held.state.at(i), is_table});
    }
  }
  return found;
}

// Lays the holdings end to end, and takes one of `parts` equal lengths. That cuts few of them.
void add_share(std::vector<Holding> holdings, int parts, int index, std::vector<Holding>& shares) {
  int64_t total = 0;
  for (const Holding& holding : holdings) total += holding.placement.elements;
  Range own = share(total, parts, index);
  for (Holding& holding : holdings) {
    const Range part = overlap(own, {0, holding.placement.elements});
    own.begin -= holding.placement.elements;
    if (part.size == 0) continue;
    holding.placement = holding.placement.part(part);
    holding.values += part.begin;
    shares.push_back(std::move(holding));
  }
}

std::vector<Holding> trainer_holdings(const RankState& rank) {
  Holdings found = find_holdings(rank, Copies::kAll);
  add_delay_holdings(rank, false, found.of_all_replicas);
  std::ranges::move(found.along_dp, std::back_inserter(found.of_all_replicas));
  return std::move(found.of_all_replicas);
}

std::vector<Holding> trainer_share(const RankState& rank, const std::vector<int>& keepers) {
  const RankMesh mesh = mesh_of(rank.plan);
  const int own = mesh.rank_of(rank.at);
  // With several folders, the owner of a tied or replicated parameter may see another.
  const bool one_folder =
      std::count(keepers.begin(), keepers.begin() + mesh.size(), keepers[own]) == mesh.size();
  Holdings found = find_holdings(rank, one_folder ? Copies::kOwned : Copies::kAll);

  std::vector<Holding> shares;
  const auto share_among = [&](std::vector<int> ranks, std::vector<Holding> holdings) {
    std::erase_if(ranks, [&](int other) { return keepers[other] != keepers[own]; });
    add_share(std::move(holdings), static_cast<int>(ranks.size()),
              static_cast<int>(std::ranges::find(ranks, own) - ranks.begin()), shares);
  };
  std::vector<int> replicas;
  for (const int other : mesh.group(own, Axis::kSharding)) {
    std::ranges::copy(mesh.group(other, Axis::kDp), std::back_inserter(replicas));
  }
  share_among(replicas, std::move(found.of_all_replicas));
  share_among(mesh.group(own, Axis::kDp), std::move(found.along_dp));
  add_delay_holdings(rank, one_folder, shares);
  return shares;
}

// Nobody else has a table's numbers, so its rank needs them all and saves them all.
std::vector<Holding> with_table(const Holder& rank, std::vector<Holding> holdings) {
  if (rank.table == nullptr) return holdings;
  std::ranges::move(table_holdings(rank.plan, *rank.table), std::back_inserter(holdings));
  return holdings;
}

}  // namespace

void Holder::catch_up() const {
  if (trainer != nullptr) trainer->parameters.catch_up();
  if (table != nullptr) table->catch_up();
}

std::vector<Holding> holdings_of(const Holder& rank) {
  return with_table(
      rank, rank.trainer != nullptr ? trainer_holdings(*rank.trainer) : std::vector<Holding>());
}

std::vector<Holding> holdings_to_save(const Holder& rank, const std::vector<int>& keepers) {
  return with_table(rank, rank.trainer != nullptr ? trainer_share(*rank.trainer, keepers)
                                                  : std::vector<Holding>());
}

}  // namespace sortie
