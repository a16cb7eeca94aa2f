#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/mesh.h"
#include "runtime/device.h"

namespace sortie {

namespace plan {
class Plan;
}
class WeightFiles;

// A rank's shards of the weights, with their gradients and optimizer state.
class Parameters {
 public:
  struct Held {
    int param = 0;
    Shard shard;
    Range elements;      // in the flat buffers
    bool owned = false;  // of all copies in this replica, the one that is counted and saved
  };

  // `squared_norm` is in device memory.
  Parameters(const plan::Plan& plan, const Coordinates& at, Device& device, double* squared_norm);

  // Takes each parameter from `files` if they have it, and else gives it fresh values.
  void load(const WeightFiles* files);

  float* weights_of(int param) const { return floats(weights_) + offsets_[param]; }
  float* gradients_of(int param) const { return gradients() + offsets_[param]; }
  float* gradients() const { return floats(gradients_); }

  // Brings each shard to the host, piece by piece.
  using Reader = std::function<void(const Held&, int64_t first, std::span<const float> piece)>;
  void read(int64_t piece_elements, const Reader& reader) const;

  // Adds this rank's part of the squared norm of all gradients to `*squared_norm`.
  void add_squared_norm() const { add_squared_norm_(); }
  // Both leave the gradients zeroed.
  void update(const UpdateStep& step) const { update_(step); }
  void discard_gradients();

 private:
  static float* floats(const DeviceMemory& memory) {
    return reinterpret_cast<float*>(memory.get());
  }
  void prepare_update(std::vector<Update::Segment> segments);

  const plan::Plan& plan_;
  Device& device_;
  int64_t trained_elements_;
  std::vector<Held> held_;
  std::vector<int64_t> offsets_;  // by parameter
  DeviceMemory weights_;
  DeviceMemory gradients_;
  DeviceMemory first_state_;
  DeviceMemory second_state_;
  Device::SquareSum add_squared_norm_;
  Device::Updater update_;
};

// Waits for all work enqueued so far. Only outside a step, when none of it depends on a peer.
void synchronize(Device& device);

}  // namespace sortie
