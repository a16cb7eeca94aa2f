#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace sortie {

// XXH64 with seed 0, which is what `xxhsum` prints. It finds damage, not forgery.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  std::string digits() const;  // 16, hexadecimal

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string checksum_of(std::string_view text);

}  // namespace sortie
