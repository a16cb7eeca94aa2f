#include "runtime/io/delimited_cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace sortie {
namespace {

bool is_digit(char letter) {
  return letter >= '0' && letter <= '9';
}

}  // namespace

Words::Words(std::string_view cell)
    : rest_(cell), is_list_(cell.starts_with('[') && cell.ends_with(']')) {
  if (is_list_) rest_ = cell.substr(1, cell.size() - 2);
}

// NumPy wraps a long list over several lines.
std::string_view Words::next() {
  const auto parts = [&](char letter) {
    return letter == ' ' || (is_list_ && (letter == ',' || letter == '\n' || letter == '\r'));
  };
  const auto* begin = std::find_if_not(rest_.begin(), rest_.end(), parts);
  const auto* end = std::find_if(begin, rest_.end(), parts);
  rest_ = {end, rest_.end()};
  return {begin, end};
}

std::optional<double> number_in(std::string_view word, bool decimal_comma) {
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

bool starts_like_number(std::string_view cell) {
  const size_t first = cell.find_first_not_of("[+-. ");
  return first != std::string_view::npos && (is_digit(cell[first]) || cell[first] == ']');
}

bool holds_list(std::string_view cell) {
  Words words(cell);
  return (cell.starts_with('[') && starts_like_number(cell)) ||
         (number_in(words.next(), true) && number_in(words.next(), true));
}

bool may_have_thousands(std::string_view word) {
  constexpr size_t kGroup = 3;
  if (word.starts_with('-') || word.starts_with('+')) word.remove_prefix(1);
  if (word.size() < kGroup + 2 || word.size() > 2 * kGroup + 1 || word[0] == '0') return false;
  const char mark = word[word.size() - kGroup - 1];
  return (mark == '.' || mark == ',') &&
         static_cast<size_t>(std::ranges::count_if(word, is_digit)) == word.size() - 1;
}

}  // namespace sortie
