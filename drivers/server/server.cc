#include "drivers/server/server.h"

#include "carrier/state/holdings.h"
#include "carrier/state/table_parts.h"
#include "drivers/train/steps.h"
#include "runtime/tables/table_store.h"

namespace sortie {

Server::Server(const PreparedJob& prepared, const CarrierSetup& setup, Control& control,
               Doorbell& doorbell)
    : prepared_(prepared),
      whereabouts_(prepared.plan, control, doorbell),
      links_(prepared, setup, Hardware(), control, doorbell),
      host_([&doorbell] { doorbell.ring(); }, links_.networked()) {
  tables_.emplace(prepared, setup.options.rank, nullptr,
                  RankTables::Carrier{control, doorbell, whereabouts_, links_, host_, buses_});
  buses_ = links_.connect_buses(host_, nullptr, tables_->parcel_options());
  if (!setup.options.resume) load_weights();
}

void Server::load_weights() {
  tables_->store()->load(prepared_.weights.get());
}

std::optional<std::string> Server::run(Checkpoints& checkpoints) {
  Device& device = tables_->store()->device();
  const auto allocate = [this, &device](size_t bytes) {
    return staging_.emplace_back(device.allocate_staging(bytes)).get();
  };
  tables_->start(checkpoints
                     .begin({.plan = prepared_.plan,
                             .device = device,
                             .table = tables_->store(),
                             .load_weights = [this] { load_weights(); },
                             .allocate_staging = allocate})
                     .step);
  Pause pause = tables_->serve();
  for (; pause.reason == Pause::Reason::kCheckpoint; pause = tables_->serve()) {
    checkpoints.save(pause.position);
  }
  tables_->log_traffic();
  if (pause.reason == Pause::Reason::kStop) return save_and_stop(checkpoints, pause.position);
  checkpoints.run_ended(pause.position);
  return std::nullopt;
}

std::vector<WeightPart> Server::weight_parts() const {
  return table_weight_parts(prepared_.plan, *tables_->store());
}

}  // namespace sortie
