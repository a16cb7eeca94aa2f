#pragma once

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <string_view>
#include <type_traits>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {

// Reads a decimal number that came from `origin`, a flag or a variable. Throws InputError.
template <typename Number>
Number parse_number(std::string_view origin, std::string_view text) {
  Number number{};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error == std::errc::result_out_of_range) {
    throw InputError(fmt::format("{}: {} is out of range.", origin, quote(text)));
  }
  if (error != std::errc() || stop != end || !std::isfinite(number)) {
    const std::string_view kind = std::is_floating_point_v<Number> ? "a number"
                                  : std::is_signed_v<Number>       ? "a whole number"
                                                                   : "a whole number, 0 or more";
    throw InputError(fmt::format("{}: expected {}, found {}.", origin, kind, quote(text)));
  }
  return number;
}

}  // namespace sortie
