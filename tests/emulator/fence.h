// Keeps host code out of device memory, where the CPU has memory protection keys: touching it ends
// the process with a message and SIGSEGV. Without them these do nothing.
#pragma once

#include <cstddef>

namespace sortie::emulator {

bool has_fence();
void fence_in(void* pages, size_t bytes);
// For the calling thread only.
void set_fence_open(bool open);

}  // namespace sortie::emulator
