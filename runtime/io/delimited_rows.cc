#include "runtime/io/delimited_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "base/text_decoding.h"
#include "base/types.h"
#include "runtime/io/delimited_cells.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr std::array<std::string_view, 3> kLabelNames{"label", "class", "target"};

bool same_name(std::string_view a, std::string_view b) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(a, b, {}, lower, lower);
}

bool starts_with_number(std::string_view cell) {
  return number_in(Words(cell).next(), true).has_value();
}

bool holds_several(std::string_view cell) {
  Words words(cell);
  return words.is_list() || (number_in(words.next(), true) && !words.next().empty());
}

bool is_integer(DType dtype) {
  return dtype == DType::kI64 || dtype == DType::kI32;
}

// Beyond 2^53 a double skips integers.
double largest_of(DType dtype) {
  if (is_integer(dtype)) return dtype == DType::kI64 ? 0x1p53 - 1 : 0x1p31 - 1;
  return dtype == DType::kF32 ? std::numeric_limits<float>::max()
                              : std::numeric_limits<double>::max();
}

}  // namespace

DelimitedRows::DelimitedRows(const std::vector<Column>& columns)
    : columns_(columns), numbers_(columns.size()) {
  int sequences = 0;
  for (int id = 0; id < std::ssize(columns); ++id) {
    const Column& column = columns[id];
    if (std::ranges::count(columns, std::optional(id), &Column::lengths) > 0) continue;
    const DType dtype = column.type.dtype;
    if (!is_integer(dtype) && dtype != DType::kF32 && dtype != DType::kF64) {
      throw InputError(fmt::format("input {} is {}, but delimited text gives I64, I32, F32 or F64.",
                                   quote(column.name), name_of(dtype)));
    }
    fields_.push_back({id, std::nullopt});
    sequences += column.lengths ? 1 : 0;
  }
  cell_each_ = sequences > 1;  // nothing else would tell where one ends
}

bool DelimitedRows::is_wide(const Field& field) const {
  return column_of(field).lengths || column_of(field).type.shape.elements(1) > 1;
}

bool DelimitedRows::all_named() const {
  return std::ranges::all_of(fields_, [](const Field& field) { return field.cell.has_value(); });
}

bool DelimitedRows::is_heading(std::string_view line) {
  split_cells(line, separator_in(line).value_or(','), cells_);
  const auto is_name = [&](std::string_view cell) {
    const auto same = [&](std::string_view name) { return same_name(cell, name); };
    return std::ranges::any_of(columns_, same, &Column::name) ||
           std::ranges::any_of(kLabelNames, same);
  };
  return std::ranges::none_of(cells_, starts_with_number) || std::ranges::any_of(cells_, is_name);
}

void DelimitedRows::begin(char separator, std::string_view header) {
  separator_ = separator;
  split_cells(header, separator, cells_);
  header_cells_ = cells_.size();
  place_by_header(cells_);
}

// One input may go unnamed, as the ids do under "label,w1,w2".
void DelimitedRows::place_by_header(const std::vector<std::string_view>& names) {
  const auto cell_named = [&](std::string_view name) -> std::optional<size_t> {
    const auto found =
        std::ranges::find_if(names, [&](std::string_view cell) { return same_name(cell, name); });
    if (found == names.end()) return std::nullopt;
    return found - names.begin();
  };
  const auto narrow = std::ranges::count_if(fields_, [&](auto& field) { return !is_wide(field); });
  for (Field& field : fields_) {
    field.cell = cell_named(column_of(field).name);
    for (const std::string_view name : kLabelNames) {
      if (!field.cell && narrow == 1 && !is_wide(field)) field.cell = cell_named(name);
    }
  }
  const auto unnamed = std::ranges::count_if(fields_, [](auto& field) { return !field.cell; });
  if (unnamed > 1 || unnamed == std::ssize(fields_)) return;
  // pandas writes its index first, without a name.
  size_t free_cell = skipped_cells_ = names[0].empty() ? 1 : 0;
  while (std::ranges::count(fields_, std::optional(free_cell), &Field::cell) > 0) ++free_cell;
  std::ranges::stable_sort(fields_, {},
                           [&](auto& field) { return field.cell.value_or(free_cell); });
  if (unnamed == 0) skipped_cells_ = fields_[0].cell.value_or(0);
}

bool DelimitedRows::learn_from(std::string_view line, int64_t number) {
  if (cell_each_ || separator_ == ' ') return true;
  split_cells(line, separator_, cells_);
  const size_t room = std::max(fields_.size() + skipped_cells_, all_named() ? header_cells_ : 0);
  if (cells_.size() > room) return true;
  const auto several = std::ranges::find_if(cells_, holds_several);
  if (several == cells_.end()) return false;
  cell_each_ = true;
  learned_from_ = number;
  place_wide_field(several - cells_.begin());
  return true;
}

// If only one input can have several numbers, the cell that has them is its own.
void DelimitedRows::place_wide_field(size_t cell) {
  const auto wide = [&](const Field& field) { return is_wide(field); };
  const auto named = [](const Field& field) { return field.cell.has_value(); };
  if (std::ranges::count_if(fields_, wide) != 1 || std::ranges::any_of(fields_, named)) return;
  const auto found = std::ranges::find_if(fields_, wide);
  const Field field = *found;
  fields_.erase(found);
  fields_.insert(fields_.begin() + static_cast<ptrdiff_t>(cell), field);
}

void DelimitedRows::settle() {
  if (all_named()) return;
  for (size_t i = 0; i < fields_.size(); ++i) fields_[i].cell = skipped_cells_ + i;
  header_cells_ = skipped_cells_ + fields_.size();
}

std::string DelimitedRows::describe_form() const {
  std::vector<std::string> names;
  names.reserve(fields_.size());
  for (const Field& field : fields_) names.push_back(quote(column_of(field).name));
  return fmt::format(" A row of this file is {}, with a cell for each {}{}.",
                     join(names, ", then "), cell_each_ ? "input" : "number",
                     learned_from_ > 0 ? fmt::format(", as on line {}", learned_from_) : "");
}

bool DelimitedRows::read(std::string_view line, int64_t number) {
  split_cells(line, separator_, cells_);
  if (cells_.empty()) return false;
  for (std::vector<double>& numbers : numbers_) numbers.clear();
  cell_each_ ? read_cell_each() : read_spread(number);
  for (const Field& field : fields_) check_count(field);
  return true;
}

void DelimitedRows::read_cell_each() {
  if (cells_.size() > header_cells_) {
    throw InputError(fmt::format("it has {}, but should have {}.{}",
                                 counted(std::ssize(cells_), "cell"), header_cells_,
                                 describe_form()));
  }
  for (const Field& field : fields_) {
    const size_t cell = field.cell.value_or(cells_.size());
    Words words(cell < cells_.size() ? cells_[cell] : "");
    for (auto word = words.next(); !word.empty(); word = words.next())
      add_number(field, word, cell);
  }
}

// A sequence takes the cells that the other inputs leave.
void DelimitedRows::read_spread(int64_t line) {
  int64_t spare = std::ssize(cells_) - static_cast<int64_t>(skipped_cells_);
  for (const Field& field : fields_) {
    if (!column_of(field).lengths) spare -= column_of(field).type.shape.elements(1);
  }
  size_t cell = skipped_cells_;
  for (const Field& field : fields_) {
    const Column& column = column_of(field);
    const int64_t count =
        column.lengths ? std::max<int64_t>(spare, 0) : column.type.shape.elements(1);
    const size_t next = std::max(cell, std::min(cell + count, cells_.size()));
    size_t end = next;
    if (column.lengths) {
      while (end > cell && cells_[end - 1].empty()) --end;
      check_alignment(line, end < next);
    }
    for (; cell < end; ++cell) add_number(field, cells_[cell], cell);
    cell = next;
  }
  if (cell >= cells_.size()) return;
  throw InputError(fmt::format("it has {}, but should have {}.{}",
                               counted(std::ssize(cells_), "cell"), cell, describe_form()));
}

// Where the label has a column of its own, a row that ends early lacks it, and its last id must not
// pass for one.
void DelimitedRows::check_alignment(int64_t line, bool has_gap) {
  const Shaped shaped{line, cells_.size()};
  if (!first_) first_ = shaped;
  if (!other_width_ && shaped.cells != first_->cells) other_width_ = shaped;
  if (!gap_ && has_gap) gap_ = shaped;
  if (!gap_ || !other_width_) return;
  const Shaped& odd = first_->cells != gap_->cells ? *first_ : *other_width_;
  throw InputError(fmt::format(
      "line {} has empty cells, and ends in cell {}, but line {} ends in cell {}. Either keep what "
      "follows the ids in one column, or leave no cell empty.",
      gap_->line, gap_->cells, odd.line, odd.cells));
}

void DelimitedRows::add_number(const Field& field, std::string_view word, size_t cell) {
  const Column& column = column_of(field);
  const auto refuse = [&](std::string_view cause) {
    throw InputError(fmt::format("cell {} has {} for input {}, which {}", cell + 1,
                                 word.empty() ? "nothing" : quote(shortened(word)),
                                 quote(column.name), cause));
  };
  const std::optional<double> number = number_in(word, separator_ != ',');
  if (!number) {
    return refuse(fmt::format("needs a number.{}{}", describe_form(), explain_lookalike(word, 1)));
  }
  if (std::abs(*number) > largest_of(column.type.dtype)) refuse("cannot hold so large a number.");
  if (is_integer(column.type.dtype)) {
    if (may_have_thousands(word)) refuse("may mean thousands or decimals. Write plain digits.");
    if (*number != static_cast<double>(static_cast<int64_t>(*number))) {
      refuse("needs a whole number.");
    }
  }
  numbers_[field.column].push_back(*number);
}

void DelimitedRows::check_count(const Field& field) {
  const Column& column = column_of(field);
  const Shape& shape = column.type.shape;
  const auto count = std::ssize(numbers_[field.column]);
  const auto refuse = [&](const std::string& cause) {
    throw InputError(fmt::format("it has {} for input {}, {}", counted(count, "number"),
                                 quote(column.name), cause));
  };
  if (!column.lengths) {
    if (count == shape.elements(1)) return;
    return refuse(fmt::format("which takes {}.{}", shape.elements(1), describe_form()));
  }
  if (count > shape.elements(1)) {
    refuse(fmt::format("whose shape {} allows {}. Shorten the row, or raise that maximum.",
                       to_string(shape), shape.elements(1)));
  }
  if (count % shape.elements(2) != 0) {
    refuse(fmt::format("which takes {} for each position.", shape.elements(2)));
  }
  const int64_t positions = count / shape.elements(2);
  std::vector<double>& length = numbers_[*column.lengths];
  if (length.empty()) length.push_back(static_cast<double>(positions));
  if (length[0] == static_cast<double>(positions)) return;
  refuse(fmt::format("but an input with the same lengths has {}.",
                     counted(static_cast<int64_t>(length[0]), "position")));
}

}  // namespace sortie
