#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

#include "tests/emulator/access_history.h"
#include "tests/emulator/emulator.h"

namespace sortie::emulator {

inline constexpr int kPoison = 0xff;  // NaN as any float, and -1 as any integer

struct Allocation {
  std::byte* data = nullptr;
  size_t size = 0;
  int device = 0;  // for pinned memory, the one that was current
  bool pinned = false;
  bool freed = false;
  uint64_t generation = 0;
  AccessHistory history;

  size_t offset_of(const void* memory) const {
    return static_cast<const std::byte*>(memory) - data;
  }
  std::string describe() const;  // "an allocation of 64 bytes on GPU 1"
};

// All device and pinned memory.
class Memory {
 public:
  // Poisoned. Null if the host has no room.
  void* allocate(size_t bytes, int device, bool pinned);
  void free(Allocation& allocation);

  // The one that holds this byte, which may have been freed lately.
  Allocation* find(const void* memory);
  int64_t bytes_used(int device) const;

  // Why an operation on `device` may not use `range`, if it may not.
  std::optional<std::string> objection(Bytes range, int device);
  // Reports a race with an earlier access.
  void note(Bytes range, const Access& access, const Clock& before);
  void forget_accesses();

 private:
  std::map<const void*, Allocation> allocations_;
  // Freed, but still mapped, so that a late use is recognised.
  std::deque<const void*> quarantine_;
  size_t quarantined_bytes_ = 0;
};

}  // namespace sortie::emulator
