#include "runtime/io/delimited_cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>

namespace sortie {
namespace {

constexpr std::array<std::string_view, 5> kSpaces{" ", "\t", "\u00a0", "\u200b", "\ufeff"};

bool is_digit(char letter) {
  return letter >= '0' && letter <= '9';
}

std::string_view trimmed(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    if (text.empty() || (is_digit(text.front()) && is_digit(text.back()))) break;
    before = text.size();
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

bool is_within(std::string_view text, char opening, char closing) {
  return text.size() >= 2 && text.front() == opening && text.back() == closing;
}

std::string_view inside(std::string_view text) {
  return trimmed(text.substr(1, text.size() - 2));
}

// Of the first `separator` outside quotes and brackets, or else of the end.
size_t place_of(char separator, std::string_view text) {
  char closing = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (is_digit(letter)) continue;
    if (closing != 0) {
      if (letter == closing) closing = 0;
    } else if (letter == separator) {
      return i;
    } else if (letter == '"' || letter == '[') {
      closing = letter == '[' ? ']' : '"';
    }
  }
  return text.size();
}

// A spreadsheet that did not know the separator took each line for one cell, and quoted it.
std::string_view unwrapped(std::string_view line) {
  return is_within(line, '"', '"') && line.find('"', 1) == line.size() - 1 ? inside(line) : line;
}

}  // namespace

std::optional<char> separator_in(std::string_view line) {
  line = trimmed(unwrapped(line));
  for (const char separator : {'\t', ';', ','}) {
    if (place_of(separator, line) < line.size()) return separator;
  }
  return std::nullopt;
}

void split_cells(std::string_view line, char separator, std::vector<std::string_view>& cells) {
  cells.clear();
  for (line = unwrapped(line); !line.empty();) {
    const size_t end = place_of(separator, line);
    const std::string_view cell = trimmed(line.substr(0, end));
    if (separator != ' ' || !cell.empty()) {
      cells.push_back(is_within(cell, '"', '"') ? inside(cell) : cell);
    }
    line.remove_prefix(std::min(end + 1, line.size()));
  }
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
}

Words::Words(std::string_view cell) : rest_(cell), is_list_(is_within(cell, '[', ']')) {
  if (is_list_) rest_ = inside(cell);
}

std::string_view Words::next() {
  const auto parts = [&](char letter) { return letter == ' ' || (is_list_ && letter == ','); };
  const auto* begin = std::find_if_not(rest_.begin(), rest_.end(), parts);
  const auto* end = std::find_if(begin, rest_.end(), parts);
  rest_ = {end, rest_.end()};
  return {begin, end};
}

std::optional<double> number_in(std::string_view word, bool decimal_comma) {
  constexpr size_t kExactDigits = 15;
  if (!word.empty() && word.size() <= kExactDigits && std::ranges::all_of(word, is_digit)) {
    int64_t whole = 0;
    for (const char digit : word) whole = whole * 10 + (digit - '0');
    return static_cast<double>(whole);
  }
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  std::array<char, 64> letters{};
  if (word.size() > letters.size()) return std::nullopt;
  const char* end =
      std::replace_copy(word.begin(), word.end(), letters.data(), ',', decimal_comma ? '.' : ',');
  double number = 0;
  const auto [stop, error] = std::from_chars(letters.data(), end, number);
  if (error != std::errc() || stop != end || !std::isfinite(number)) return std::nullopt;
  return number;
}

bool may_have_thousands(std::string_view word) {
  constexpr size_t kGroup = 3;
  if (word.size() < kGroup + 2 || word.size() > 2 * kGroup + 1 || word[0] == '0') return false;
  const char mark = word[word.size() - kGroup - 1];
  return (mark == '.' || mark == ',') &&
         static_cast<size_t>(std::ranges::count_if(word, is_digit)) == word.size() - 1;
}

}  // namespace sortie
