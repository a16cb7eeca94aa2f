#pragma once

#include <optional>
#include <string>
#include <vector>

#include "carrier/session/rank_tables.h"
#include "carrier/state/weight_parts.h"

namespace sortie {

// A connected rank beside the mesh, which has a table and nothing else.
class Server {
 public:
  // Connects to the other ranks and loads its parts of the weights, unless it is to resume.
  Server(const PreparedJob& prepared, const CarrierSetup& setup, Control& control,
         Doorbell& doorbell);

  // Like run_steps().
  std::optional<std::string> run(Checkpoints& checkpoints);
  std::vector<WeightPart> weight_parts() const;

 private:
  void load_weights();

  const PreparedJob& prepared_;
  Whereabouts whereabouts_;
  Links links_;
  std::vector<DeviceMemory> staging_;
  std::optional<RankTables> tables_;
  // After all that its actor uses, so that it stops first.
  ActorHost host_;
  Links::Buses buses_;
};

}  // namespace sortie
