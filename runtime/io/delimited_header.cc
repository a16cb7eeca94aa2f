#include "runtime/io/delimited_header.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <string>

#include "base/text.h"
#include "base/text_decoding.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Column = DataRequest::Column;
using Field = RowLayout::Field;

constexpr std::array<std::string_view, 3> kLabelNames{"label", "class", "target"};
constexpr std::array<std::string_view, 8> kValues{"nan",  "inf",  "na",   "n/a",
                                                  "null", "none", "true", "false"};

// NumPy writes "# " before its header, and pandas "Unnamed: 0" for a column that had no name.
std::string name_in(std::string_view cell) {
  if (cell.starts_with("# ")) cell.remove_prefix(2);
  std::string name(cell.starts_with("Unnamed: ") ? "" : cell);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return name;
}

struct Numbered {
  std::string stem;
  int number = 0;
};

// "x" and 12, of x12, x_12, x.12 or x[12].
std::optional<Numbered> numbered(std::string name) {
  constexpr size_t kMostDigits = 9;
  if (name.ends_with(']')) name.pop_back();
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  if (digits == name.size() || name.size() - digits > kMostDigits) return std::nullopt;
  const int number = std::stoi(name.substr(digits));
  name.resize(digits);
  return Numbered{name.substr(0, name.find_last_not_of("_.-[ ") + 1), number};
}

bool is_wide(const Column& column) {
  return column.lengths || column.type.shape.elements(1) > 1;
}

bool is_lengths(const Columns& columns, int id) {
  return std::ranges::count(columns, std::optional(id), &Column::lengths) > 0;
}

std::vector<Field> fields_of(const Columns& columns) {
  std::vector<Field> fields;
  for (int id = 0; id < std::ssize(columns); ++id) {
    if (!is_lengths(columns, id)) fields.push_back({.column = id});
  }
  return fields;
}

// Hands each of its columns out once.
class Header {
 public:
  explicit Header(Cells cells) {
    for (const std::string_view cell : cells) names_.push_back(name_in(cell));
    while (!names_.empty() && names_.back().empty()) names_.pop_back();
    taken_.resize(names_.size());
  }

  size_t size() const { return names_.size(); }
  bool skips_columns() const { return std::ranges::count(taken_, false) > 0; }

  void take_named(const std::string& name, std::vector<size_t>& cells) {
    const auto found = std::ranges::find(names_, name);
    if (found == names_.end() || taken_[found - names_.begin()]) return;
    if (std::find(found + 1, names_.end(), name) != names_.end()) refuse_twice(name);
    take(found - names_.begin(), cells);
  }

  void take_nameless_after(std::vector<size_t>& cells) {
    while (!cells.empty() && cells.back() + 1 < size() && names_[cells.back() + 1].empty()) {
      take(cells.back() + 1, cells);
    }
  }

  // In the order of their numbers, wherever they stand.
  void take_series(const std::string& stem, std::vector<size_t>& cells) {
    std::map<int, size_t> series;
    for (const size_t cell : free_cells()) {
      const std::optional name = numbered(names_[cell]);
      if (!name || name->stem != stem) continue;
      if (!series.emplace(name->number, cell).second) refuse_twice(names_[cell]);
    }
    for (const auto& [number, cell] : series) take(cell, cells);
  }

  void take_unnamed(Column& column, const std::vector<size_t>& lists, std::vector<size_t>& cells) {
    if (!column.headings.empty()) return take_as_before(column, cells);
    const auto is_free = [&](size_t cell) { return cell < size() && !taken_[cell]; };
    if (const auto stem = is_wide(column) ? only_series(column) : std::nullopt) {
      take_series(*stem, cells);
      if (column.lengths) return;  // another file may have more of them
    } else if (is_wide(column) && std::ranges::count_if(lists, is_free) == 1) {
      take(*std::ranges::find_if(lists, is_free), cells);
    } else {
      take_rest(column, cells);
    }
    const auto has_name = [&](size_t cell) { return cell < size() && !names_[cell].empty(); };
    if (!std::ranges::all_of(cells, has_name)) return;
    for (const size_t cell : cells) column.headings.push_back(names_[cell]);
  }

 private:
  [[noreturn]] static void refuse_twice(const std::string& name) {
    throw InputError(
        fmt::format("the header has column {} twice. Rename one.", quote(shortened(name))));
  }

  void take(size_t cell, std::vector<size_t>& cells) {
    taken_[cell] = true;
    cells.push_back(cell);
  }

  std::vector<size_t> free_cells() const {
    std::vector<size_t> cells;
    for (size_t cell = 0; cell < size(); ++cell) {
      if (!taken_[cell]) cells.push_back(cell);
    }
    return cells;
  }

  // The stem of free columns such as w1, w2, w3, if just one such series fits the input.
  std::optional<std::string> only_series(const Column& column) const {
    std::map<std::string, int64_t> sizes;
    for (const size_t cell : free_cells()) {
      if (const std::optional name = numbered(names_[cell])) ++sizes[name->stem];
    }
    std::erase_if(sizes, [&](const auto& series) {
      return column.lengths ? series.second < 2 : series.second != column.type.shape.elements(1);
    });
    return sizes.size() == 1 ? std::optional(sizes.begin()->first) : std::nullopt;
  }

  void take_as_before(const Column& column, std::vector<size_t>& cells) {
    for (const std::string& heading : column.headings) {
      const size_t before = cells.size();
      take_named(heading, cells);
      if (cells.size() > before) continue;
      throw InputError(fmt::format(
          "the header has no column {}, which feeds input {} in an earlier file. Name the columns "
          "alike.",
          quote(shortened(heading)), quote(column.name)));
    }
  }

  void take_rest(const Column& column, std::vector<size_t>& cells) {
    std::vector<size_t> rest = free_cells();
    if (rest.empty()) return cells.push_back(size());
    // pandas writes its index first, without a name.
    if (rest.size() > 1 && names_[0].empty() && !names_[1].empty()) rest.erase(rest.begin());
    const bool fits =
        column.lengths || rest.size() == 1 || std::ssize(rest) == column.type.shape.elements(1);
    if (!fits || rest.back() - rest.front() >= rest.size()) {
      throw InputError(fmt::format(
          "the header does not say where input {0} is: both {1} and {2} could be. Give its column "
          "that name, or number its columns, as in {3}1, {3}2.",
          quote(column.name), quote(shortened(names_[rest.front()])),
          quote(shortened(names_[rest.back()])), printable(column.name)));
    }
    for (const size_t cell : rest) take(cell, cells);
  }

  std::vector<std::string> names_;  // in lower case
  std::vector<bool> taken_;
};

}  // namespace

bool names_an_input(Cells cells, const Columns& columns) {
  return std::ranges::any_of(cells, [&](std::string_view cell) {
    const std::string name = name_in(cell);
    const std::string stem = numbered(name).value_or(Numbered{name}).stem;
    const auto is_named = [&](const Column& column) {
      return name_in(column.name) == name || (is_wide(column) && name_in(column.name) == stem);
    };
    return std::ranges::count(kLabelNames, name) > 0 || std::ranges::any_of(columns, is_named);
  });
}

bool heads_only_input(Cells cells, const Columns& columns) {
  const auto is_name = [](std::string_view cell) {
    const std::string name = name_in(cell);
    return name.empty() ||
           (name[0] >= 'a' && name[0] <= 'z' && std::ranges::count(kValues, name) == 0);
  };
  return fields_of(columns).size() == 1 && std::ranges::all_of(cells, is_name) &&
         std::ranges::count(cells, "") < std::ssize(cells);
}

RowLayout layout_without_header(const Columns& columns, const std::vector<size_t>& lists) {
  RowLayout layout{.fields = fields_of(columns)};
  std::vector<Field>& fields = layout.fields;
  const auto is_sequence = [](const Column& column) { return column.lengths.has_value(); };
  if (lists.empty() && std::ranges::count_if(columns, is_sequence) <= 1) return layout;
  // If only one input can have several numbers, the cell that has them is its own.
  const auto wide = [&](const Field& field) { return is_wide(columns[field.column]); };
  if (lists.size() == 1 && lists[0] < fields.size() && std::ranges::count_if(fields, wide) == 1) {
    const auto found = std::ranges::find_if(fields, wide);
    const Field field = *found;
    fields.erase(found);
    fields.insert(fields.begin() + static_cast<ptrdiff_t>(lists[0]), field);
  }
  for (Field& field : fields) field.cells = {layout.width++};
  return layout;
}

RowLayout layout_from_header(Cells header, Columns& columns, const std::vector<size_t>& lists) {
  Header names(header);
  RowLayout layout{.fields = fields_of(columns), .width = names.size()};
  const auto narrow = std::ranges::count_if(
      layout.fields, [&](const Field& field) { return !is_wide(columns[field.column]); });
  for (int id = 0; id < std::ssize(columns); ++id) {
    if (is_lengths(columns, id)) layout.fields.push_back({.column = id});
  }
  for (Field& field : layout.fields) {
    names.take_named(name_in(columns[field.column].name), field.cells);
  }
  std::erase_if(layout.fields, [&](const Field& field) {
    return field.cells.empty() && is_lengths(columns, field.column);
  });

  Field* unnamed = nullptr;
  for (Field& field : layout.fields) {
    const Column& column = columns[field.column];
    if (is_wide(column)) {
      names.take_nameless_after(field.cells);
      names.take_series(name_in(column.name), field.cells);
    } else if (field.cells.empty() && narrow == 1) {
      for (const std::string_view name : kLabelNames) {
        names.take_named(std::string(name), field.cells);
      }
      if (field.cells.size() > 1) {
        throw InputError(fmt::format("both {} and {} could be input {}. Give one that name.",
                                     quote(header[field.cells[0]]), quote(header[field.cells[1]]),
                                     quote(column.name)));
      }
    }
    if (!field.cells.empty()) continue;
    if (unnamed != nullptr) {
      throw InputError(fmt::format("the header names neither input {} nor {}. Name all but one.",
                                   quote(columns[unnamed->column].name), quote(column.name)));
    }
    unnamed = &field;
  }
  if (unnamed != nullptr) names.take_unnamed(columns[unnamed->column], lists, unnamed->cells);

  for (const Field& field : layout.fields) {
    layout.width = std::max(layout.width, field.cells.back() + 1);
  }
  for (Field& field : layout.fields) {
    const Column& column = columns[field.column];
    field.open = field.cells.back() + 1 == layout.width &&
                 (column.lengths || (is_wide(column) && field.cells.size() == 1));
  }
  if (names.skips_columns() && std::ranges::none_of(layout.fields, &Field::open)) {
    layout.most_cells = header.size();
  }
  return layout;
}

}  // namespace sortie
