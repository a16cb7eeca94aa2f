#include "python/host_blocks.h"

#include <stdexcept>

namespace sortie::python {

HostMemoryObserver HostBlocks::observer() {
  return [this](const std::shared_ptr<std::byte>& memory, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(blocks_, [](const auto& block) { return block.second.memory.expired(); });
    blocks_[memory.get()] = {memory, bytes};
  };
}

nb::object HostBlocks::owner_of(const void* address) const {
  using Share = std::shared_ptr<std::byte>;
  const auto* const byte = static_cast<const std::byte*>(address);
  Share share;
  {
    const std::scoped_lock lock(mutex_);
    if (auto block = blocks_.upper_bound(byte); block != blocks_.begin()) {
      --block;
      if (byte <= block->first + block->second.bytes) share = block->second.memory.lock();
    }
  }
  if (!share) throw std::logic_error("a tensor lies outside the memory that its device gave out");
  return nb::capsule(new Share(std::move(share)),
                     [](void* held) noexcept { delete static_cast<Share*>(held); });
}

}  // namespace sortie::python
