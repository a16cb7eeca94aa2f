#include "drivers/server/server.h"

namespace sortie {

std::optional<std::string> serve_tables(const Run& run) {
  RankTables& tables = *run.engine.tables();
  Pause pause = tables.serve();
  for (; pause.reason == Pause::Reason::kCheckpoint; pause = tables.serve()) {
    run.checkpoints.save(pause.position);
  }
  tables.log_traffic();
  if (pause.reason == Pause::Reason::kStop) return run.checkpoints.save_and_stop(pause.position);
  run.checkpoints.run_ended(pause.position);
  return std::nullopt;
}

}  // namespace sortie
