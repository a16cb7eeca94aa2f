#include "tests/kernels/allocations.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {
std::atomic<int64_t> allocations = 0;
std::atomic<size_t> largest = 0;
}  // namespace

void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  ++allocations;
  for (size_t known = largest; known < bytes && !largest.compare_exchange_weak(known, bytes);) {
  }
  return std::malloc(bytes);
}
// Inlined, these would look to GCC like a mismatch of new and free.
[[gnu::noinline]] void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept {
  std::free(memory);
}

int64_t sortie::allocation_count() {
  return allocations;
}

size_t sortie::take_largest_allocation() {
  return largest.exchange(0);
}
