// What a checkpoint keeps of users' operators: the bytes that their hooks give, for each rank.
#pragma once

#include <string>
#include <vector>

#include "carrier/checkpoint/stored_checkpoint.h"
#include "carrier/session/engine.h"

namespace sortie {

class OwnOp;

// The state of a rank's ops between two steps, for any thread to save.
class OpSnapshot {
 public:
  // Calls the hooks, so it belongs on the thread that calls the kernels.
  explicit OpSnapshot(const Engine& engine);

  // Why it cannot be saved; empty if it can.
  const std::string& trouble() const { return trouble_; }
  void add_to(checkpoint::Manifest& manifest, Inventory& inventory);

 private:
  struct Taken {
    checkpoint::OpState record;
    std::vector<float> words;
  };

  void take(OwnOp& op, const RankState& rank);

  std::vector<Taken> taken_;
  std::string trouble_;
};

// Gives a rank's ops their state back.
class OpRestorer {
 public:
  // Reads, and changes no op. Throws DamagedCheckpoint.
  OpRestorer(StoredCheckpoint& stored, const Engine& engine);

  // Why the run cannot go on, as in "cannot resume, as ..."; empty if it can.
  const std::string& refusal() const { return refusal_; }
  const std::string& warning() const { return warning_; }
  // Returns a refusal if a hook fails.
  std::string load();

 private:
  struct Pending {
    OwnOp* op;
    std::string bytes;
  };

  std::string prepare(OwnOp& op, StoredCheckpoint& stored, const RankState& rank);
  void note_doubt(const OwnOp& op, const checkpoint::Manifest& manifest);

  std::vector<Pending> pending_;
  std::string refusal_;
  std::string warning_;
};

}  // namespace sortie
