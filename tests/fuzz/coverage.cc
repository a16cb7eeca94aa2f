// GCC calls one function from every basic block. This turns those calls into libFuzzer's counters.
#include <cstdint>

namespace {

constexpr uintptr_t kCounters = 1 << 17;

// libFuzzer finds the section by its name.
alignas(64) [[gnu::used, gnu::section("__libfuzzer_extra_counters")]] uint8_t counters[kCounters];

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::no_sanitize("address", "undefined")]] void __wrap___sanitizer_cov_trace_pc() {
  // Relative to the binary, so that a seed means the same run wherever that is loaded.
  const uintptr_t block = reinterpret_cast<uintptr_t>(__builtin_return_address(0)) -
                          reinterpret_cast<uintptr_t>(counters);
  ++counters[(block ^ block >> 17) % kCounters];
}
