#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace sortie {

// What two cores write is kept this far apart: a cache line and the one prefetched with it.
inline constexpr size_t kCacheLinePair = 128;

// Zeroed memory that the same user's processes on this host can map. It has no name in any file
// system, so nothing is left behind however its users end. Throws RunError.
class SharedMemory {
 public:
  explicit SharedMemory(size_t bytes);
  // Maps another's memory, which its creator must still hold.
  explicit SharedMemory(const std::string& address);
  SharedMemory(SharedMemory&& other) noexcept;
  SharedMemory& operator=(SharedMemory&& other) noexcept;
  ~SharedMemory();

  std::string address() const { return address_; }
  std::span<std::byte> bytes() const { return bytes_; }

  // Equal for two processes that can map each other's memory.
  static std::string host_identity();
  // Equal for all processes of one kernel, in whatever container.
  static std::string machine_identity();

 private:
  SharedMemory() = default;
  void map(size_t bytes);

  int file_ = -1;  // only the creator keeps one
  std::string address_;
  std::span<std::byte> bytes_;
};

}  // namespace sortie
