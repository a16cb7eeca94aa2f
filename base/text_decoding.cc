#include "base/text_decoding.h"

#include <fmt/core.h>
#include <unistr.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr size_t kLongestShown = 60;
// The JSON library spells each out in its errors, in eight bytes, and copies that several times.
constexpr int64_t kMostLineEndsAndTabs = 1 << 23;

// How many of the first bytes are valid UTF-8.
size_t utf8_length(std::string_view bytes) {
  const auto* begin = reinterpret_cast<const uint8_t*>(bytes.data());
  const uint8_t* invalid = u8_check(begin, bytes.size());
  return invalid == nullptr ? bytes.size() : invalid - begin;
}

// A lone "\r" must end a line too, or the first comment would swallow the file.
std::string with_plain_line_ends(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r') {
      plain += text[i];
    } else if (!text.substr(i).starts_with("\r\n")) {
      plain += '\n';
    }
  }
  return plain;
}

bool is_control(char letter) {
  return static_cast<unsigned char>(letter) < ' ' && (letter < '\t' || letter > '\r');
}

std::string_view line_of(std::string_view text, int line) {
  for (; line > 1 && !text.empty(); --line) {
    text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
  }
  return text.substr(0, text.find('\n'));
}

}  // namespace

bool looks_binary(std::string_view bytes) {
  return std::ranges::any_of(bytes, is_control);
}

size_t text_length(std::string_view bytes) {
  return utf8_length({bytes.begin(), std::ranges::find_if(bytes, is_control)});
}

std::string decode_text(std::string_view bytes, const std::string& path) {
  while (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
  std::string text = with_plain_line_ends(bytes);
  if (std::ranges::count(text, '\n') + std::ranges::count(text, '\t') > kMostLineEndsAndTabs) {
    throw InputError(fmt::format("{}: this is too large: it has more than {} line ends and tabs.",
                                 printable(path), kMostLineEndsAndTabs));
  }
  const size_t length = text_length(text);
  if (length == text.size()) return text;
  throw InputError(fmt::format("{}:{}: found the byte {:#04x}, so {}", printable(path),
                               LineCounter(text).line_at(length),
                               static_cast<uint8_t>(text[length]), kNotText));
}

bool is_utf8(std::string_view text) {
  return utf8_length(text) == text.size();
}

int LineCounter::line_at(size_t position) {
  for (; counted_ < std::min(position, text_.size()); ++counted_) {
    if (text_[counted_] == '\n') ++line_;
  }
  return line_;
}

std::string explain_lookalike(std::string_view text, int line) {
  struct Lookalike {
    std::string_view character;
    std::string_view advice;
  };
  constexpr std::string_view kCurly = "curly quotes: use straight ones (\")";
  constexpr std::string_view kDash = "a long dash: use a hyphen (-)";
  constexpr std::string_view kInvisible = "an invisible character: type the line again";
  constexpr std::array<Lookalike, 10> kLookalikes{{
      {"\u201c", kCurly},
      {"\u201d", kCurly},
      {"\u2018", kCurly},
      {"\u2019", kCurly},
      {"\u2013", kDash},
      {"\u2014", kDash},
      {"\u2212", kDash},
      {"\u00a0", "a no-break space: use a plain one"},
      {"\u200b", kInvisible},
      {kByteOrderMark, kInvisible},
  }};
  const std::string_view content = line_of(text, line);
  for (const Lookalike& lookalike : kLookalikes) {
    if (content.find(lookalike.character) != std::string_view::npos) {
      return fmt::format(" This line has {}.", lookalike.advice);
    }
  }
  return "";
}

std::string explain_json_error(std::string_view error, std::string_view text, int line) {
  for (const std::string_view lead : {"] ", " - "}) {
    const size_t end = error.find(lead);
    if (end != std::string_view::npos) error.remove_prefix(end + lead.size());
  }
  error = error.substr(0, std::min(error.find("; last read"), 2 * kLongestShown));
  std::string cause = fmt::format("this is not valid JSON: {}.", printable(error));
  if (line == 0) return cause;
  cause += explain_lookalike(text, line);
  std::string_view content = line_of(text, line);
  content.remove_prefix(std::min(content.find_first_not_of(" \t"), content.size()));
  if (content.empty() || content.size() > kLongestShown) return cause;
  return fmt::format("{} The line reads: {}", cause, printable(shortened(content)));
}

std::string shortened(std::string_view text) {
  const size_t length = utf8_length(text.substr(0, kLongestShown));
  return std::string(text.substr(0, length)) + (length < text.size() ? "..." : "");
}

}  // namespace sortie
