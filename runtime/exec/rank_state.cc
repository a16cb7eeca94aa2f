#include "runtime/exec/rank_state.h"

#include "base/totals.h"
#include "proto/views.h"
#include "runtime/io/batching.h"
#include "runtime/io/dataset.h"
#include "runtime/state/delay_line.h"

namespace sortie {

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
      arena(device.allocate(planned_bytes(plan, at.stage()).activations)),
      host(device),
      delay_lines(make_delay_lines(plan, at.stage(), device)),
      communicator(device, std::move(rings)) {}

void RankState::begin_round(const Round& next) {
  round = next;
  if (round.inspect) host.reserve(inspection_bytes);
  totals.begin_round();
}

std::string RankState::describe_row(int64_t row) const {
  if (round.data == nullptr) return "row " + std::to_string(round.rows_before + row);
  round.batching->select(round.batch, row, {&row, 1});
  return round.data->describe_row(row);
}

Range RankState::micro_batch(int index) const {
  return micro_batch_rows(round.rows, replicas_of(plan), replica_of(plan, at), plan.micro_batches(),
                          index);
}

}  // namespace sortie
