#include "base/text_decoding.h"

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using namespace std::string_view_literals;

constexpr size_t kLongestShown = 60;
constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

// Windows writes a byte order mark. Without one, the zero halves of ASCII letters tell.
const char* wide_encoding(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe\0\0"sv)) return "UTF-32LE";
  if (bytes.starts_with("\0\0\xfe\xff"sv)) return "UTF-32BE";
  if (bytes.starts_with("\xff\xfe")) return "UTF-16LE";
  if (bytes.starts_with("\xfe\xff")) return "UTF-16BE";
  if (bytes.size() < 8) return nullptr;
  const auto alternates = [&](size_t letter) {
    for (size_t i = 0; i < 8; ++i) {
      if ((bytes[i] != 0) != (i % 2 == letter)) return false;
    }
    return true;
  };
  if (alternates(0)) return "UTF-16LE";
  return alternates(1) ? "UTF-16BE" : nullptr;
}

std::optional<std::string> to_utf8(std::string bytes, const char* encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  const std::unique_ptr<void, int (*)(iconv_t)> closer(converter, iconv_close);
  std::string text(bytes.size() * 2, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  if (in_left > 0) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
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

bool continues_character(char byte) {
  return (static_cast<unsigned char>(byte) & 0xc0) == 0x80;
}

// The bytes of the first character; 0 if it is not valid UTF-8.
size_t character_size(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc0 || lead > 0xf4 || text.size() < size) return 0;
  uint32_t code = lead & (0x7fU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (!continues_character(text[i])) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  constexpr std::array<uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code < kLeast[size] || code > 0x10ffff || surrogate ? 0 : size;
}

std::string_view line_of(std::string_view text, int line) {
  for (; line > 1 && !text.empty(); --line) {
    text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
  }
  return text.substr(0, text.find('\n'));
}

}  // namespace

bool is_wide_text(std::string_view bytes) {
  return wide_encoding(bytes) != nullptr;
}

bool looks_binary(std::string_view bytes) {
  return wide_encoding(bytes) == nullptr && std::ranges::any_of(bytes, is_control);
}

std::string decode_text(std::string_view bytes, const std::string& path) {
  std::optional<std::string> converted;
  if (const char* encoding = wide_encoding(bytes)) {
    converted = to_utf8(std::string(bytes), encoding);
    if (!converted) {
      throw InputError(
          fmt::format("{}: cannot read this as {}. Save it as UTF-8.", printable(path), encoding));
    }
    bytes = *converted;
  }
  while (bytes.starts_with(kUtf8Mark)) bytes.remove_prefix(kUtf8Mark.size());
  std::string text = with_plain_line_ends(bytes);
  if (const auto control = std::ranges::find_if(text, is_control); control != text.end()) {
    throw InputError(fmt::format("{}:{}: found the byte {}, so this is not a text file.",
                                 printable(path), LineCounter(text).line_at(control - text.begin()),
                                 printable({&*control, 1})));
  }
  return text;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const size_t size = character_size(text);
    if (size == 0) return false;
    text.remove_prefix(size);
  }
  return true;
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
      {kUtf8Mark, kInvisible},
  }};
  const std::string_view content = line_of(text, line);
  for (const Lookalike& lookalike : kLookalikes) {
    if (content.find(lookalike.character) != std::string_view::npos) {
      return fmt::format(" This line has {}.", lookalike.advice);
    }
  }
  return is_utf8(content) ? "" : " This line is not valid UTF-8: save the file as UTF-8.";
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
  std::string shown;
  while (!text.empty() && shown.size() < kLongestShown) {
    const size_t size = character_size(text);
    shown += size == 0 ? "\ufffd" : text.substr(0, size);
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return text.empty() ? shown : shown + "...";
}

}  // namespace sortie
