#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "python/areas.h"
#include "runtime/device.h"

namespace sortie::python {

// The blocks of host memory that a rank's device has given out. Python may keep a view beyond the
// call and the run, so each view owns a share of its block.
class HostBlocks {
 public:
  // For CarrierSetup. This object must outlive the rank.
  HostMemoryObserver observer();

  // The owner for a view of `address`. Needs the GIL.
  nb::object owner_of(const void* address) const;

 private:
  struct Block {
    std::weak_ptr<std::byte> memory;
    size_t bytes = 0;
  };

  mutable std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;  // by their start
};

}  // namespace sortie::python
