#pragma once

#include <cstddef>

namespace sortie::emulator {

// A function with a stack of its own. Unlike boost::context::fiber it tells AddressSanitizer of its
// switches, and can be dropped half-way without unwinding.
class Fiber {
 public:
  using Entry = void (*)(Fiber& self);  // must not return

  explicit Fiber(Entry entry);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  void resume();
  void suspend();  // from within

 private:
  void arrive(void* caller);

  Entry entry_;
  void* stack_;
  void* context_ = nullptr;  // of whichever side is not running
  const void* caller_stack_ = nullptr;
  size_t caller_stack_bytes_ = 0;
  void* fake_stack_ = nullptr;
};

}  // namespace sortie::emulator
