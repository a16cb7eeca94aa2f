#include "runtime/io/delimited_header.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

// What stands before the number that ends a name.
std::optional<std::string_view> stem_of(std::string_view name) {
  const size_t length = name.find_last_not_of("0123456789") + 1;
  if (length == name.size()) return std::nullopt;
  return name.substr(0, length);
}

}  // namespace

bool same_name(std::string_view a, std::string_view b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

DelimitedHeader::DelimitedHeader(const std::vector<std::string_view>& cells) {
  // That is what pandas calls a column that it read without a name.
  for (const std::string_view cell : cells) {
    names_.emplace_back(cell.starts_with("Unnamed: ") ? "" : cell);
  }
  while (!names_.empty() && names_.back().empty()) names_.pop_back();
  claimed_.resize(names_.size());
}

std::optional<Range> DelimitedHeader::claim(std::string_view name) {
  const auto found =
      std::ranges::find_if(names_, [&](std::string_view cell) { return same_name(cell, name); });
  if (found == names_.end()) return std::nullopt;
  const auto end = std::find_if(found + 1, names_.end(), [](auto& cell) { return !cell.empty(); });
  const Range cells{found - names_.begin(), end - found};
  std::fill(claimed_.begin() + cells.begin, claimed_.begin() + cells.end(), true);
  return cells;
}

std::optional<Range> DelimitedHeader::series() const {
  std::optional<Range> found;
  for (int64_t begin = 0, end = 1; begin < size(); begin = end++) {
    const auto stem = stem_of(names_[begin]);
    if (!stem || claimed_[begin]) continue;
    while (end < size() && !claimed_[end] && stem_of(names_[end]) == stem) ++end;
    if (end - begin == 1) continue;
    if (found) return std::nullopt;
    found = {begin, end - begin};
  }
  return found;
}

Range DelimitedHeader::rest(std::string_view input) const {
  std::vector<int64_t> free;
  for (int64_t cell = 0; cell < size(); ++cell) {
    if (!claimed_[cell]) free.push_back(cell);
  }
  // pandas writes its index first, without a name.
  if (free.size() > 1 && names_[0].empty() && !names_[1].empty()) free.erase(free.begin());
  if (free.empty()) return {size(), 1};
  if (free.back() - free.front() < std::ssize(free)) return {free.front(), std::ssize(free)};
  throw InputError(fmt::format(
      "the header does not say where input {} is: both {} and {} could be. Give its first column "
      "that name, or number its columns, as in w1, w2.",
      quote(input), quote(names_[free.front()]), quote(names_[free.back()])));
}

}  // namespace sortie
