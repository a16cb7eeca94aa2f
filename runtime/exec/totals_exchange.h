#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "runtime/comm/communicator.h"

namespace sortie {

namespace plan {
class Plan;
}

// What all ranks know when a round ends. They add the same numbers in the same order, so they agree
// to the bit.
struct RoundTotals {
  struct Loss {
    double sum = 0;
    double count = 0;
  };
  struct Culprit {
    int sequence = 0;  // of the instruction
    int rank = 0;
  };

  std::vector<Loss> losses;
  double squared_norm = 0;
  bool stream_ended = false;
  bool stop_requested = false;
  std::optional<int> data_changed_on;  // the first rank that has seen so
  bool save_requested = false;
  std::optional<Culprit> first_non_finite;  // only after an inspection

  // The weighted sum of the means. A loss that counted nothing is 0.
  double loss(const plan::Plan& plan) const;
  bool counted_nothing() const;
  // The stream had ended before this round, so it is no step of training.
  bool ran_dry() const { return stream_ended && counted_nothing(); }
  // What turns the summed gradients into those of the loss.
  double normalization(const plan::Plan& plan) const;
  double gradient_norm(const plan::Plan& plan) const;
  bool finite(const plan::Plan& plan) const;
  bool allow_update(const plan::Plan& plan) const;
};

// Holds this rank's totals (base/totals.h) and shares them with all ranks. It is the one point in a
// step at which the host waits for the device.
class TotalsExchange {
 public:
  TotalsExchange(const plan::Plan& plan, int rank, Device& device);

  double* own() const { return all() + index_ * size_; }  // in device memory

  void begin_round();
  void note_stream_end() { notes().stream_ended = 1; }
  void note_non_finite(int sequence);
  // `requested` is asked as each round ends.
  void watch_stop_request(std::function<bool()> requested) {
    stop_requested_ = std::move(requested);
  }
  // So is `changed`, and thus after the round's last read and before its update.
  void watch_data(std::function<bool()> changed) { data_changed_ = std::move(changed); }

  void watch_save_request(std::function<bool()> requested) {
    save_requested_ = std::move(requested);
  }

  // Call until it returns true; result() is then the round's. Throws the device's BadIndex.
  [[nodiscard]] bool exchange(Communicator& communicator, std::optional<int> ring);
  const RoundTotals& result() const { return result_; }
  // With the remote updater, only the tables see the summed gradients.
  void set_squared_norm(double squared_norm) { result_.squared_norm = squared_norm; }

 private:
  enum class Phase { kCollecting, kGathering, kDownloading };
  struct Notes {
    double stream_ended = 0;
    double first_non_finite = 0;
    double requests = 0;  // a bit for each
  };

  double* all() const { return reinterpret_cast<double*>(memory_.get()); }
  // Staging holds all ranks' totals, and then this rank's notes.
  std::span<double> on_host() const {
    return {reinterpret_cast<double*>(staging_.get()), ranks_.size() * size_};
  }
  Notes& notes() const { return *reinterpret_cast<Notes*>(on_host().data() + on_host().size()); }
  void add_up();

  Device& device_;
  int size_;
  std::vector<int> ranks_;       // in the order of the world ring
  std::vector<bool> adds_loss_;  // of each: all shards of a layer have the whole loss
  int index_;
  DeviceMemory memory_;
  DeviceMemory staging_;
  Phase phase_ = Phase::kCollecting;
  Event downloaded_;
  std::function<bool()> stop_requested_;
  std::function<bool()> data_changed_;
  std::function<bool()> save_requested_;
  RoundTotals result_;
};

}  // namespace sortie
