// Text in UTF-8, and how to point at a fault in it.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace sortie {

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
inline constexpr std::string_view kNotText =
    "this is not text in UTF-8. If it is in UTF-16 or another encoding, save it as UTF-8.";

// Whether the bytes have control characters that no text has.
bool looks_binary(std::string_view bytes);

// How many of the first bytes are valid UTF-8 without such characters.
size_t text_length(std::string_view bytes);

// The text with no byte order mark, and with "\n" for every line end. Throws InputError.
std::string decode_text(std::string_view bytes, const std::string& path);

bool is_utf8(std::string_view text);

// Counts lines from 1, as far as a position that only moves forward.
class LineCounter {
 public:
  explicit LineCounter(std::string_view text) : text_(text) {}

  int line_at(size_t position);

 private:
  std::string_view text_;
  size_t counted_ = 0;
  int line_ = 1;
};

// A sentence to append to a syntax error if the line has a character that word processors put in
// place of a plain one, such as a curly quote. Otherwise empty.
std::string explain_lookalike(std::string_view text, int line);

// A JSON parser's error on that line (0 if it is unknown), reworded for people.
std::string explain_json_error(std::string_view error, std::string_view text, int line);

// The start of a value that may be too long to show, or not UTF-8.
std::string shortened(std::string_view text);

}  // namespace sortie
