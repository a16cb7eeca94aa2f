#include "tests/emulator/memory.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "tests/emulator/fence.h"

namespace sortie::emulator {
namespace {

constexpr size_t kMostQuarantined = 256;
constexpr size_t kMostQuarantinedBytes = size_t{64} << 20;
constexpr size_t kPoisonFileBytes = size_t{1} << 20;

int make_poison_file() {
  const std::string poison(kPoisonFileBytes, static_cast<char>(kPoison));
  const int file = memfd_create("poison", MFD_CLOEXEC);
  if (file >= 0 && write(file, poison.data(), poison.size()) == std::ssize(poison)) return file;
  throw std::system_error(errno, std::generic_category(), "cannot make the emulator's poison");
}

// Copy-on-write, so that a large workspace which nothing touches costs neither time nor memory.
bool poison(const Allocation& allocation) {
  static const int file = make_poison_file();
  for (size_t at = 0; at < allocation.size; at += kPoisonFileBytes) {
    if (mmap(allocation.data + at, std::min(kPoisonFileBytes, allocation.size - at),
             PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file, 0) == MAP_FAILED) {
      return false;
    }
  }
  if (!allocation.pinned) fence_in(allocation.data, allocation.size);
  return true;
}

const char* verb(const Access& access) {
  return access.writes ? "writes" : "reads";
}

}  // namespace

std::string Allocation::describe() const {
  if (pinned) return fmt::format("a pinned allocation of {} bytes", size);
  return fmt::format("an allocation of {} bytes on GPU {}", size, device);
}

void* Memory::allocate(size_t bytes, int device, bool pinned) {
  void* const pages = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  const Allocation allocation{.data = static_cast<std::byte*>(pages),
                              .size = bytes,
                              .device = device,
                              .pinned = pinned,
                              .generation = generation()};
  if (!poison(allocation)) {
    munmap(pages, bytes);
    return nullptr;
  }
  allocations_[pages] = allocation;
  return pages;
}

void Memory::free(Allocation& allocation) {
  allocation.freed = true;
  allocation.history = {};
  poison(allocation);
  quarantine_.push_back(allocation.data);
  quarantined_bytes_ += allocation.size;
  while (quarantine_.size() > kMostQuarantined || quarantined_bytes_ > kMostQuarantinedBytes) {
    const auto oldest = allocations_.extract(quarantine_.front());
    quarantine_.pop_front();
    quarantined_bytes_ -= oldest.mapped().size;
    munmap(oldest.mapped().data, oldest.mapped().size);
  }
}

Allocation* Memory::find(const void* memory) {
  const auto next = allocations_.upper_bound(memory);
  if (next == allocations_.begin()) return nullptr;
  Allocation& allocation = std::prev(next)->second;
  return allocation.offset_of(memory) < allocation.size ? &allocation : nullptr;
}

int64_t Memory::bytes_used(int device) const {
  const uint64_t now = generation();
  size_t used = 0;
  for (const auto& [address, one] : allocations_) {
    if (one.device == device && !one.pinned && !one.freed && one.generation == now) {
      used += one.size;
    }
  }
  return static_cast<int64_t>(used);
}

std::optional<std::string> Memory::objection(Bytes range, int device) {
  const Allocation* const allocation = find(range.data);
  if (allocation == nullptr) {
    return fmt::format("uses {} bytes of pageable memory: {} is in no device or pinned allocation",
                       range.size, range.data);
  }
  if (allocation->freed) return fmt::format("uses {} after it was freed", allocation->describe());
  if (!allocation->pinned && allocation->device != device) {
    return fmt::format("is on the wrong device for {}", allocation->describe());
  }
  const size_t offset = allocation->offset_of(range.data);
  if (range.size > allocation->size - offset) {
    return fmt::format("is out of bounds: it uses {} bytes from byte {} of {}", range.size, offset,
                       allocation->describe());
  }
  return std::nullopt;
}

void Memory::note(Bytes range, const Access& access, const Clock& before) {
  Allocation& allocation = *find(range.data);
  const size_t offset = allocation.offset_of(range.data);
  const auto race = allocation.history.add(offset, offset + range.size, access, before);
  if (!race) return;
  report(fmt::format("race: {} {} byte {} of {}, which {} {}, and nothing orders the two.",
                     *access.operation, verb(access), race->offset, allocation.describe(),
                     *race->other.operation, verb(race->other)));
}

void Memory::forget_accesses() {
  for (auto& [address, allocation] : allocations_) allocation.history = {};
}

}  // namespace sortie::emulator
