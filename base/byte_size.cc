#include "base/byte_size.h"

#include <fmt/core.h>

#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

std::optional<double> bytes_in(std::string_view written) {
  std::string unit;
  for (const unsigned char letter : written) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(letter));
  }
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  if (power == std::string_view::npos) return std::nullopt;
  unit.erase(0, 1);
  if (unit == "b") return std::pow(1000, power + 1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024, power + 1);
  return std::nullopt;
}

}  // namespace

int64_t parse_byte_size(std::string_view origin, std::string_view text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::optional<double> unit = bytes_in(text.substr(rest - text.data()));
  if (error != std::errc() || !unit || !std::isfinite(number) ||
      std::abs(number * *unit) > 0x1p62) {
    throw InputError(
        fmt::format("{}: expected a size such as 512MiB or 16G, found {}.", origin, quote(text)));
  }
  return std::llround(number * *unit);
}

}  // namespace sortie
