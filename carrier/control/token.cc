#include "carrier/control/token.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <system_error>

namespace sortie {

std::string fresh_token() {
  std::array<unsigned char, 32> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot draw the job's secret");
  }
  std::string token;
  for (const unsigned char byte : bytes) token += fmt::format("{:02x}", byte);
  return token;
}

}  // namespace sortie
