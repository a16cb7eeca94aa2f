#include "carrier/timing/run_queue.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace sortie {
namespace {

// It holds the time on a core, the time in the queue, and a count.
constexpr const char* kStatistics = "/proc/thread-self/schedstat";

}  // namespace

RunQueue::RunQueue() : statistics_(open(kStatistics, O_RDONLY | O_CLOEXEC), kStatistics) {}

int64_t RunQueue::nanoseconds_waited() const {
  if (!statistics_.is_open()) return 0;
  std::array<char, 96> text{};
  const ssize_t size = pread(statistics_.descriptor(), text.data(), text.size(), 0);
  const char* const begin = text.data();
  const char* const end = begin + std::max<ssize_t>(size, 0);
  const char* const space = std::find(begin, end, ' ');
  int64_t waited = 0;
  if (space != end) std::from_chars(space + 1, end, waited);
  return waited;
}

}  // namespace sortie
