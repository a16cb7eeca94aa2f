#include "tests/emulator/fence.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <string_view>

namespace sortie::emulator {
namespace {

struct sigaction earlier_handler;

// On its return the access is tried again, and the earlier handler gets the fault.
void explain_fault(int signal, siginfo_t* fault, void* /*context*/) {
  constexpr std::string_view kLine = "emulator: host code touched device memory.\n";
  if (fault->si_code == SEGV_PKUERR) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kLine.data(), kLine.size());
  }
  sigaction(signal, &earlier_handler, nullptr);
  if (fault->si_code <= 0) raise(signal);  // it was sent, so it would not come again
}

int take_key() {
  const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  if (key < 0) return key;
  struct sigaction explaining {};
  explaining.sa_sigaction = explain_fault;
  explaining.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &explaining, &earlier_handler);
  return key;
}

int key() {
  static const int taken = take_key();
  return taken;
}

}  // namespace

bool has_fence() {
  return key() >= 0;
}

void fence_in(void* pages, size_t bytes) {
  if (has_fence()) pkey_mprotect(pages, bytes, PROT_READ | PROT_WRITE, key());
}

void set_fence_open(bool open) {
  if (has_fence()) pkey_set(key(), open ? 0 : PKEY_DISABLE_ACCESS);
}

}  // namespace sortie::emulator
