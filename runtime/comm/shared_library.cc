#include <string>
#include <utility>

#include "base/text.h"
#include "runtime/comm/peer_doorbells.h"
#include "runtime/comm/shared_ring.h"

namespace sortie {
namespace {

class SharedMemoryLibrary final : public RingLibrary {
 public:
  explicit SharedMemoryLibrary(const RingContext& context)
      : store_(context.store), doorbell_(context.doorbell), peer_doorbells_(context.store) {}

  std::unique_ptr<Ring> connect(const RingSpec& spec) override try {
    std::vector<Doorbell*> peers;
    for (const int rank : spec.members) {
      if (rank != spec.members[spec.index]) peers.push_back(&peer_doorbells_.of(rank));
    }
    SharedRingParts parts{spec, doorbell_, spec.index == 0 ? create(spec) : join(spec),
                          std::move(peers)};
    return spec.link ? make_shared_link(std::move(parts)) : make_shared_group(std::move(parts));
  } catch (const RunError& error) {
    throw RunError("cannot connect ring " + quote(spec.name) + ": " + error.what());
  }

 private:
  static std::string key(const RingSpec& spec, size_t member) {
    return "shared/" + spec.name + "/" + std::to_string(member);
  }

  // Returns once all have mapped the memory, so that this member may leave at any time after.
  SharedMemory create(const RingSpec& spec) {
    SharedMemory memory(spec.link ? shared_link_bytes(spec) : shared_group_bytes(spec));
    store_.set(key(spec, 0), memory.address());
    for (size_t member = 1; member < spec.members.size(); ++member) store_.get(key(spec, member));
    return memory;
  }

  SharedMemory join(const RingSpec& spec) {
    SharedMemory memory(store_.get(key(spec, 0)));
    store_.set(key(spec, spec.index), "mapped");
    return memory;
  }

  Store& store_;
  Doorbell& doorbell_;
  PeerDoorbells peer_doorbells_;
};

}  // namespace

std::unique_ptr<RingLibrary> make_shared_memory_library(const RingContext& context) {
  return std::make_unique<SharedMemoryLibrary>(context);
}

}  // namespace sortie
