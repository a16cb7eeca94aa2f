#include "runtime/exec/rank_state.h"

#include "base/totals.h"
#include "proto/views.h"

namespace sortie {
namespace {

size_t arena_bytes(const plan::Plan& plan, int stage) {
  int64_t bytes = 0;
  for (const plan::Graph& graph : plan.graphs()) {
    bytes = std::max(bytes, graph.lanes(stage).arena_bytes());
  }
  return bytes;
}

}  // namespace

RankState::RankState(const plan::Plan& job_plan, int rank, Device& its_device,
                     std::vector<std::unique_ptr<Ring>> rings, const Operators& user_operators,
                     RankHooks carrier_hooks)
    : plan(job_plan),
      at(mesh_of(plan).coordinates_of(rank)),
      operators(user_operators),
      hooks(std::move(carrier_hooks)),
      device(its_device),
      totals(plan, rank, device),
      parameters(plan, at, device, totals.own() + sortie::totals::kSquaredNorm),
      arena(device.allocate(arena_bytes(plan, at.pp))),
      communicator(device, std::move(rings)),
      reducer(communicator, parameters.gradients()) {}

void RankState::begin_round(const Round& next) {
  round = next;
  totals.begin_round();
}

Range RankState::micro_batch(int index) const {
  return micro_batch_rows(round.rows, plan.mesh().dp(), at.dp, plan.micro_batches(), index);
}

}  // namespace sortie
