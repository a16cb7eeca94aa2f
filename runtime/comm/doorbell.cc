#include "runtime/comm/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

#include "runtime/comm/shared_memory.h"

namespace sortie {
namespace {

using Clock = std::chrono::steady_clock;
using Word = std::atomic<uint32_t>;
static_assert(Word::is_always_lock_free && sizeof(Word) == sizeof(uint32_t));

// A ring stays in the word until the owner takes it. Every write is a sequentially consistent
// exchange, so of a ringer and a sleeper, the later one sees all that the earlier one did.
constexpr uint32_t kAwake = 0;
constexpr uint32_t kRung = 1;
constexpr uint32_t kAsleep = 2;

void relax_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool spin_until(const Word& word, const std::function<bool()>& poll, Clock::time_point end) {
  for (; Clock::now() < end; relax_core()) {
    if (word.load(std::memory_order_relaxed) == kRung || poll()) return true;
  }
  return false;
}

void sleep_until(Word& word, Clock::time_point end) {
  while (word.load() == kAsleep) {
    const int64_t left = std::chrono::nanoseconds(end - Clock::now()).count();
    if (left <= 0) return;
    const timespec timeout{.tv_sec = left / std::nano::den, .tv_nsec = left % std::nano::den};
    syscall(SYS_futex, &word, FUTEX_WAIT, kAsleep, &timeout, nullptr, 0);
  }
}

}  // namespace

struct Doorbell::State {
  SharedMemory memory;

  Word& word() const { return *reinterpret_cast<Word*>(memory.bytes().data()); }
};

Doorbell::Doorbell() : state_(new State{SharedMemory(sizeof(Word))}) {}

Doorbell::Doorbell(const std::string& address) : state_(new State{SharedMemory(address)}) {}

Doorbell::~Doorbell() = default;

std::string Doorbell::address() const {
  return state_->memory.address();
}

void Doorbell::ring() {
  Word& word = state_->word();
  if (word.exchange(kRung) == kAsleep)
    syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Doorbell::wait(const std::function<bool()>& poll, std::chrono::microseconds spin,
                    std::chrono::microseconds timeout) {
  constexpr std::chrono::microseconds kLongest = std::chrono::hours(24 * 365);  // no overflow
  Word& word = state_->word();
  const Clock::time_point start = Clock::now();
  const Clock::time_point end = start + std::min(timeout, kLongest);
  if (!spin_until(word, poll, std::min(start + spin, end)) && word.exchange(kAsleep) != kRung &&
      !poll()) {
    sleep_until(word, end);
  }
  word.exchange(kAwake);
}

}  // namespace sortie
