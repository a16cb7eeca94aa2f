#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "carrier/checkpoint/policy.h"
#include "carrier/session/engine.h"
#include "drivers/torch/account.h"
#include "drivers/torch/world.h"
#include "graph/chain.h"
#include "runtime/exec/opaque_work.h"

namespace sortie {

// How a round has ended, alike on all ranks.
struct ChainOutcome {
  // After the squared norm and the two losses, the owner sums these. Its backward divides by the
  // first, which is a guess at the count. The second is not 0 if the counted loss is in use.
  static constexpr int kDivisorAndCounts = 2;

  double loss = 0;
  double count = 0;
  double grad_norm = 0;
  double correction = 1;  // turns the summed gradients into those of the loss
  double scale = 1;       // also clips them
  bool finite = true;
  bool stop = false;
  bool save = false;         // a checkpoint is due
  std::vector<double> sums;  // see ChainSizes
};

// What the owner of a chain's layers does in a round. On a GPU it enqueues on the rank's stream.
class ChainTasks {
 public:
  // A token's place is its offset in the arena, and it holds nothing that outlives the firing.
  struct Firing {
    int chunk = 0;
    int micro_batch = 0;
    int64_t input = -1;  // -1 at an end of the chain, as is `output`
    int64_t input_layout = 0;
    int64_t output = -1;
  };
  struct Written {
    int64_t layout = 0;
    int64_t bytes = 0;
  };

  virtual ~ChainTasks() = default;

  virtual Written forward(const Firing& firing) = 0;
  virtual Written backward(const Firing& firing) = 0;
  virtual void weight(int chunk, int micro_batch) = 0;
  // One of ChainSizes::shared is about to be summed.
  virtual void complete_gradients(int index) = 0;
  // Writes the rank's sums into its totals. In training, the shared gradients have been summed.
  virtual void write_totals() = 0;
  virtual void update(const ChainOutcome& outcome) = 0;
};

// One rank's carrier of a chain, which its owner drives round by round. Each function is a part of
// a call of the World, and every rank must make it.
class ChainRank final : private OpaqueWork {
 public:
  // Of `setup`, it takes the token and the output folder, whose metrics of the `steps_done` stay.
  ChainRank(World& world, const JobSource& source, const std::vector<ChainChunk>& chunks,
            ChainSizes sizes, CarrierSetup setup, const Hardware& hardware,
            const CheckpointPolicy& policy, int64_t steps_done);
  ~ChainRank() override;

  // In device memory, for as long as this object lasts.
  Tensor arena() const;
  Tensor totals() const;
  std::map<int, Tensor> gradients() const;  // those of ChainSizes::shared that this rank has
  std::vector<int> places_of_sums() const;  // in the totals
  Device& device() const { return engine_->device(); }

  std::optional<std::string> warning() const;

  // After an exception, the caller must fail the World.
  ChainOutcome run(ChainTasks& tasks, bool training, int64_t step, int64_t rows);
  void record(const StepMetrics& metrics);
  // Completes the output folder. Returns rank 0's summary of it.
  std::string finish();

 private:
  Action action_for(const ActionSite& site) override;
  int64_t& layout_of(int graph, int edge, int token) override;
  ChainOutcome outcome() const;
  Action kernel_action(const ActionSite& site);
  Action bucket_action(const ActionSite& site);

  World& world_;
  const CheckpointPolicy& policy_;
  ChainSizes sizes_;
  CarrierSetup setup_;
  PreparedJob prepared_;
  std::vector<plan::Stage::Held> shared_;                   // on this rank's stage
  std::vector<std::vector<std::vector<int64_t>>> layouts_;  // by graph, edge and token
  const Operators no_operators_;
  ChainTasks* tasks_ = nullptr;  // only in a round
  std::optional<ChainAccount> account_;
  std::unique_ptr<Control> line_;
  std::optional<Engine> engine_;
};

}  // namespace sortie
