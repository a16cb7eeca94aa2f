// One binary for all targets: `fuzz --target=NAME`, then libFuzzer's own arguments.
#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "sortie/errors.h"
#include "tests/fuzz/targets.h"

namespace {

const sortie::fuzz::Target* chosen = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter): libFuzzer's interface
extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const std::span words(*arguments, *count);
  for (const sortie::fuzz::Target& target : sortie::fuzz::targets()) {
    if (std::ranges::count(words, fmt::format("--target={}", target.name)) > 0) chosen = &target;
  }
  if (chosen != nullptr) return 0;
  fmt::print(stderr, "Give one of:\n");
  for (const sortie::fuzz::Target& target : sortie::fuzz::targets()) {
    fmt::print(stderr, "  --target={}\n", target.name);
  }
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const sortie::TemporaryFolder kFolder;
  try {
    chosen->read({reinterpret_cast<const char*>(data), size}, kFolder);
  } catch (const sortie::InputError& error) {
    if (*error.what() == '\0') std::abort();
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming,readability-non-const-parameter)
