#include "base/markup.h"

#include <fmt/core.h>

#include <array>
#include <bit>

#include "base/text.h"

namespace sortie {
namespace {

// The bytes of the character that `text` starts with; 0 unless it is UTF-8 that XML allows.
size_t character_bytes(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  const auto bytes = static_cast<size_t>(std::countl_one(first));
  if (bytes == 0) return 1;
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return 0;
  char32_t code = first & (0x7fU >> bytes);
  for (const char letter : text.substr(1, bytes - 1)) {
    const auto next = static_cast<unsigned char>(letter);
    if (std::countl_one(next) != 1) return 0;
    code = code << 6 | (next & 0x3fU);
  }
  constexpr std::array<char32_t, 3> kLeast{0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  const bool forbidden = surrogate || code == 0xfffe || code == 0xffff || code > 0x10ffff;
  return code < kLeast[bytes - 2] || forbidden ? 0 : bytes;
}

}  // namespace

std::string escape_markup(std::string_view text) {
  constexpr std::string_view kSpecial = "&<>\"'";
  constexpr std::array kEntities{"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
  const std::string plain = printable(text);
  std::string escaped;
  for (std::string_view rest = plain; !rest.empty();) {
    const size_t bytes = character_bytes(rest);
    if (bytes == 0) {
      escaped += fmt::format("\\x{:02x}", static_cast<unsigned char>(rest[0]));
    } else if (const size_t special = kSpecial.find(rest[0]); special != std::string_view::npos) {
      escaped += kEntities[special];
    } else {
      escaped += rest.substr(0, bytes);
    }
    rest.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return escaped;
}

}  // namespace sortie
