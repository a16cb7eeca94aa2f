#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/device.h"

namespace sortie {

// Lets the host work on a device's tensors, one piece of work at a time: in place if it can touch
// them, and else on copies. Either way it waits for the device.
class HostArea {
 public:
  explicit HostArea(Device& device) : device_(device) {}

  // The room that one tensor takes.
  static size_t room_for(size_t bytes);
  // Only while no work is under way, and the device is idle.
  void reserve(size_t bytes);

  // Call with the same arguments until it returns true.
  template <typename Body>
  [[nodiscard]] bool run(std::span<const Tensor> read, std::span<const Tensor> written,
                         Body&& body) {
    if (!arrived_) fetch(read, written);
    if (!arrived_->done()) return false;
    arrived_.reset();
    if (device_.shares_host_memory()) {
      body(read, written);
    } else {
      const std::span<const Tensor> copies = copies_;
      body(copies.first(read.size()), copies.subspan(read.size()));
      store(written);
    }
    return true;
  }

 private:
  void fetch(std::span<const Tensor> read, std::span<const Tensor> written);
  void store(std::span<const Tensor> written);

  Device& device_;
  DeviceMemory staging_;
  size_t bytes_ = 0;
  std::vector<Tensor> copies_;
  std::optional<Event> arrived_;
};

}  // namespace sortie
