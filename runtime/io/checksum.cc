#include "runtime/io/checksum.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <new>

namespace sortie {

struct Checksum::State {
  std::unique_ptr<XXH64_state_t, decltype(&XXH64_freeState)> hash{XXH64_createState(),
                                                                  &XXH64_freeState};
};

Checksum::Checksum() : state_(std::make_unique<State>()) {
  if (!state_->hash) throw std::bad_alloc();
  XXH64_reset(state_->hash.get(), 0);
}

Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  XXH64_update(state_->hash.get(), bytes.data(), bytes.size());
}

std::string Checksum::digits() const {
  return fmt::format("{:016x}", XXH64_digest(state_->hash.get()));
}

std::string checksum_of(std::string_view text) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(text)));
  return checksum.digits();
}

}  // namespace sortie
