#pragma once

#include <memory>
#include <vector>

#include "carrier/control/whereabouts.h"
#include "carrier/session/links.h"
#include "carrier/state/holdings.h"
#include "carrier/state/weight_parts.h"
#include "carrier/timing/step_timer.h"
#include "interceptors/sequencer.h"
#include "runtime/exec/rank_state.h"

namespace sortie {

class DataWatch;
class RankTables;

// One connected rank of the mesh, and the loop of its issuing thread.
class Engine {
 public:
  // Connects to the other ranks and loads the weights, unless it is to resume.
  Engine(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators,
         const Hardware& hardware, Control& control, Doorbell& doorbell);
  ~Engine();

  // Returns once all ranks have done their part of the round. Throws if one fails or all stall.
  const RoundTotals& run_round(int graph, const Round& round);
  // All ranks learn that in the same round, which updates nothing. Later rounds do not run.
  bool data_has_changed() const { return state_.totals.result().data_changed_on.has_value(); }
  // Then all call this, and rank 0 gets a message that names the file.
  std::string describe_changed_data();
  // `requested` is asked as each round ends, and all ranks' totals have its answer.
  void watch_save_request(std::function<bool()> requested) {
    state_.totals.watch_save_request(std::move(requested));
  }
  // Sends rank 0 the timings that it lacks.
  void finish_timing();

  Holder holder(const PreparedJob& prepared);
  std::vector<WeightPart> weight_parts() const;
  RankTables* tables() const { return tables_.get(); }  // null with the local updater

  const RankState& state() const { return state_; }
  std::string describe_devices() const;

 private:
  std::unique_ptr<Device> open_device(const PreparedJob& prepared, const CarrierSetup& setup) const;
  void load_weights(const PreparedJob& prepared);
  void fire_round(int graph, const Round& round);
  RankHooks hooks(const CarrierSetup& setup);
  void route(int rank, const Message& message);
  bool poll_peers(Sequencer& sequencer);
  bool waits_for_gpu(const Sequencer& sequencer) const;
  std::string describe_wait(const Sequencer& sequencer) const;

  Control& control_;
  Doorbell& doorbell_;
  int rank_;
  DataWatch* watch_;       // null without data
  bool awaits_checksums_;  // that a checkpoint will need, and no one is finding yet
  Whereabouts whereabouts_;
  Links links_;
  std::chrono::microseconds spin_;
  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> staging_;  // freed only once no transfer can hold that up
  RankState state_;
  std::unique_ptr<RankTables> tables_;
  std::unique_ptr<StepTimer> timer_;  // null if the job cannot be timed
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<std::unique_ptr<Sequencer>> sequencers_;
  // After all that its actors use, so that it stops first.
  ActorHost host_;
  Links::Buses buses_;
  bool transfers_moved_ = false;
  bool worked_ = false;  // since it last began to wait for its GPU
};

}  // namespace sortie
