#include "tests/emulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <cstdint>
#include <new>

namespace sortie::emulator {
namespace {

using boost::context::detail::jump_fcontext;
using boost::context::detail::make_fcontext;
using boost::context::detail::transfer_t;

constexpr size_t kGuardBytes = size_t{64} << 10;
constexpr size_t kStackBytes = size_t{256} << 10;

#ifdef __SANITIZE_ADDRESS__
constexpr auto start_switch = __sanitizer_start_switch_fiber;
constexpr auto finish_switch = __sanitizer_finish_switch_fiber;
#else
void start_switch(void** /*fake_stack*/, const void* /*stack*/, size_t /*bytes*/) {}
void finish_switch(void* /*fake_stack*/, const void** /*stack*/, size_t* /*bytes*/) {}
#endif

}  // namespace

Fiber::Fiber(Entry entry)
    : entry_(entry),
      stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardBytes, PROT_NONE);
  // Stacks that all began at one offset in their pages would share a few lines of the cache.
  const size_t stagger = reinterpret_cast<uintptr_t>(stack_) / kStackBytes % 64 * 320;
  context_ = make_fcontext(static_cast<std::byte*>(stack_) + kStackBytes - stagger,
                           kStackBytes - kGuardBytes - stagger, [](transfer_t from) {
                             Fiber& self = *static_cast<Fiber*>(from.data);
                             self.arrive(from.fctx);
                             self.entry_(self);
                           });
}

Fiber::~Fiber() {
  ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);
  munmap(stack_, kStackBytes);
}

void Fiber::resume() {
  void* fake_stack = nullptr;
  start_switch(&fake_stack, stack_, kStackBytes);
  context_ = jump_fcontext(context_, this).fctx;
  finish_switch(fake_stack, nullptr, nullptr);
}

void Fiber::suspend() {
  start_switch(&fake_stack_, caller_stack_, caller_stack_bytes_);
  arrive(jump_fcontext(context_, nullptr).fctx);
}

void Fiber::arrive(void* caller) {
  context_ = caller;
  finish_switch(fake_stack_, &caller_stack_, &caller_stack_bytes_);
}

}  // namespace sortie::emulator
