#include "runtime/exec/table_actions.h"

#include "proto/tables.h"
#include "proto/views.h"
#include "runtime/exec/table_client.h"

namespace sortie {
namespace {

using plan::Instruction;

// Rows that were not prefetched cost a round trip, after which the lookup starts over.
Action lookup_action(const ActionSite& site, int param) {
  RankState& rank = site.rank;
  rank.host.reserve(HostArea::room_for(site.most_bytes(site.instruction.inputs(0))) +
                    HostArea::room_for(site.most_bytes(site.instruction.outputs(0))));
  return [&rank, &cache = rank.tables->rows_of(param),
          training = site.graph.training()](ActionCall& call) {
    if (rank.tables->awaits_answer()) return false;
    const auto look_up = [&](std::span<const Tensor> ids, std::span<const Tensor> rows) {
      if (!cache.wish_for_missing(ids[0])) return cache.look_up(ids[0], rows[0]);
      // Validation follows its step's update.
      rank.tables->ask_for_rows(rank.round.step - (training ? 1 : 0), !training);
    };
    return rank.host.run(call.inputs.first(1), call.outputs, look_up) &&
           !rank.tables->awaits_answer();
  };
}

Action row_gradient_action(const ActionSite& site) {
  RankState& rank = site.rank;
  rank.host.reserve(HostArea::room_for(site.most_bytes(site.instruction.inputs(0))) +
                    HostArea::room_for(site.most_bytes(site.instruction.inputs(1))));
  const plan::Value& gradient = site.graph.values(site.instruction.outputs(0));
  return [&rank, &cache = rank.tables->rows_of(site.graph.storages(gradient.storage()).param()),
          padding = attributes_of(site.instruction.attrs()).integer("padding_index", -1)](
             ActionCall& call) {
    return rank.host.run(call.inputs, {}, [&](auto inputs, auto /*none*/) {
      cache.add_gradients(inputs[0], inputs[1], padding);
    });
  };
}

// An inspection repeats a step that the tables are done with.
bool push(RankState& rank) {
  if (!rank.round.inspect) return rank.tables->push();
  rank.tables->discard_gradients();
  return true;
}

bool commit(RankState& rank) {
  const RoundTotals& totals = rank.totals.result();
  if (rank.round.inspect) return true;
  rank.tables->commit({.lr = rank.learning_rate,
                       .normalization = totals.normalization(rank.plan),
                       .discard = !totals.allow_update(rank.plan)});
  return true;
}

// With staleness the step ends before its update, and so before its norm is known.
bool pull(RankState& rank) {
  if (rank.round.inspect) return true;
  if (rank.plan.tables().staleness() > 0) return rank.tables->has_values_for(rank.round.step + 1);
  if (!rank.tables->is_settled()) return false;
  rank.totals.set_squared_norm(rank.tables->take_squared_norm());
  return true;
}

}  // namespace

Action table_action(const ActionSite& site) {
  RankState& rank = site.rank;
  if (rank.tables == nullptr) return nullptr;
  if (const std::optional<int> param = looked_up(site.graph, site.instruction)) {
    return lookup_action(site, *param);
  }
  if (site.instruction.by_rows()) return row_gradient_action(site);
  switch (site.instruction.kind()) {
    case Instruction::PUSH_GRADIENTS:
      return [&rank](ActionCall&) { return push(rank); };
    case Instruction::UPDATE:
      return [&rank](ActionCall&) { return commit(rank); };
    case Instruction::PULL_VALUES:
      return [&rank](ActionCall&) { return pull(rank); };
    default:
      return nullptr;
  }
}

}  // namespace sortie
