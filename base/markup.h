#pragma once

#include <string>
#include <string_view>

namespace sortie {

// Text for an element or a quoted attribute of HTML or SVG. Control characters and bytes that are
// not UTF-8, which XML forbids, are spelt out as \xNN.
std::string escape_markup(std::string_view text);

}  // namespace sortie
