// Counter-based random numbers: a value depends on its key and its position in the whole tensor,
// never on which rank draws it or when. That is why any mesh gives the same numbers.
#pragma once

#include <cstdint>
#include <string_view>

namespace sortie {

// 64 random bits, which also serve as the key of a sub-stream. The mixer is SplitMix64's (Steele,
// Lea and Flood, "Fast splittable pseudorandom number generators").
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  const auto mix = [](uint64_t bits) {
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  };
  return mix(mix(key) + (counter + 1) * 0x9e3779b97f4a7c15U);
}

// The key of a named stream.
constexpr uint64_t random_key(uint64_t seed, std::string_view name) {
  for (const char letter : name) seed = random_bits(seed, static_cast<unsigned char>(letter));
  return seed;
}

}  // namespace sortie
