#include "base/markup.h"

#include <array>

#include "base/text.h"

namespace sortie {

std::string escape_markup(std::string_view text) {
  constexpr std::string_view kSpecial = "&<>\"'";
  constexpr std::array kEntities{"&amp;", "&lt;", "&gt;", "&quot;", "&#39;"};
  std::string escaped;
  for (const char letter : printable(text)) {
    if (const size_t special = kSpecial.find(letter); special != std::string_view::npos) {
      escaped += kEntities[special];
    } else {
      escaped += letter;
    }
  }
  return escaped;
}

}  // namespace sortie
