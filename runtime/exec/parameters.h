#pragma once

#include <array>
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

// A rank's shards of the weights, with their gradients and optimizer state. Under sharding it
// updates only its own part of each bucket, and has state for no other.
class Parameters {
 public:
  struct Held {
    int param = 0;
    Shard shard;
    Range elements;      // in the flat buffers
    bool owned = false;  // of all copies in this replica, the one that is counted and saved
    Range updated;       // the elements of the shard that this rank updates
    std::array<float*, 2> state{};  // of those, in device memory; null where the optimizer has none
  };

  // `squared_norm` is in device memory.
  Parameters(const plan::Plan& plan, const Coordinates& at, Device& device, double* squared_norm);

  // Takes each parameter from `files` if they have it, and else gives it fresh values.
  void load(const WeightFiles* files);

  std::span<const Held> held() const { return held_; }
  float* weights() const { return floats(weights_); }
  float* weights_of(int param) const { return weights() + offsets_[param]; }
  float* gradients_of(int param) const { return gradients() + offsets_[param]; }
  float* gradients() const { return floats(gradients_); }

  // Brings shards to the host, piece by piece.
  using Reader = std::function<void(const Held&, int64_t first, std::span<const float> piece)>;
  enum class Copies { kOwned, kAll };
  void read(int64_t piece_elements, const Reader& reader, Copies copies = Copies::kOwned) const;

  // Adds this rank's part of the squared norm of all gradients to `*squared_norm`.
  void add_squared_norm() const { add_squared_norm_(); }
  // Both leave the gradients zeroed.
  void update(const UpdateStep& step) const;
  void discard_gradients();

 private:
  static float* floats(const DeviceMemory& memory) {
    return reinterpret_cast<float*>(memory.get());
  }
  // Consecutive elements of the flat buffers that this rank updates.
  struct Part {
    Range elements;
    Range bucket;  // around them
    Device::Updater update;
  };

  void prepare_update(const Coordinates& at, double* squared_norm);
  Device::Updater make_updater(Range elements, int64_t state_offset);

  const plan::Plan& plan_;
  Device& device_;
  int64_t trained_elements_;
  std::vector<Held> held_;
  std::vector<int64_t> offsets_;  // by parameter
  DeviceMemory weights_;
  DeviceMemory gradients_;
  std::array<DeviceMemory, 2> state_;
  Device::SquareSum add_squared_norm_;
  std::vector<Part> parts_;
};

// Waits for all work enqueued so far. Only outside a step, when none of it depends on a peer.
void synchronize(Device& device);

}  // namespace sortie
