#include "runtime/io/delimited_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "base/text_decoding.h"
#include "base/types.h"
#include "runtime/io/delimited_cells.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Column = DataRequest::Column;

bool is_integer(DType dtype) {
  return dtype == DType::kI64 || dtype == DType::kI32;
}

// Beyond 2^53 a double skips integers.
double largest_of(DType dtype) {
  if (is_integer(dtype)) return dtype == DType::kI64 ? 0x1p53 - 1 : 0x1p31 - 1;
  return dtype == DType::kF32 ? std::numeric_limits<float>::max()
                              : std::numeric_limits<double>::max();
}

void check_width(size_t cells, size_t most) {
  if (cells <= most) return;
  throw InputError(fmt::format("it has {}, but should have {}. Does a cell have a separator in it?",
                               counted(static_cast<int64_t>(cells), "cell"), most));
}

}  // namespace

DelimitedRows::DelimitedRows(Columns columns, RowLayout layout, char separator)
    : columns_(std::move(columns)),
      layout_(std::move(layout)),
      separator_(separator),
      numbers_(columns_.size()) {}

void DelimitedRows::read(Cells cells, int64_t line) {
  check_width(cells.size(), layout_.most_cells.value_or(cells.size()));
  while (!cells.empty() && cells.back().empty()) cells = cells.first(cells.size() - 1);
  const size_t width = layout_.width > 0 ? layout_.width : spread(cells, line);
  if (std::ranges::none_of(layout_.fields, &Field::open)) check_width(cells.size(), width);
  for (std::vector<double>& numbers : numbers_) numbers.clear();
  for (const Field& field : layout_.fields) read_field(field, cells, line);
  for (const Field& field : layout_.fields) check_count(field.column);
}

// Gives each number a cell, and a sequence those that the other inputs leave.
size_t DelimitedRows::spread(Cells cells, int64_t line) {
  int64_t spare = std::ssize(cells);
  for (const Field& field : layout_.fields) {
    if (!columns_[field.column].lengths) spare -= columns_[field.column].type.shape.elements(1);
  }
  size_t next = 0;
  for (Field& field : layout_.fields) {
    const Column& column = columns_[field.column];
    const int64_t count = column.lengths ? spare : column.type.shape.elements(1);
    field.cells.clear();
    while (std::ssize(field.cells) < count && next < cells.size()) field.cells.push_back(next++);
    if (column.lengths) check_alignment({line, cells.size()}, count > 0 && cells[next - 1].empty());
  }
  return next;
}

// Where the label has a column of its own, a row that ends early lacks it, and its last id must not
// pass for one.
void DelimitedRows::check_alignment(Shaped shaped, bool has_gap) {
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

// Either one cell has all of an input's numbers, or each cell has one.
void DelimitedRows::read_field(const Field& field, Cells cells, int64_t line) {
  const auto place = [&](size_t i) {
    return i < field.cells.size() ? field.cells[i] : layout_.width + i - field.cells.size();
  };
  const auto text = [&](size_t i) { return place(i) < cells.size() ? cells[place(i)] : ""; };
  size_t count = field.cells.size();
  if (field.open && cells.size() > layout_.width) count += cells.size() - layout_.width;
  while (count > 0 && text(count - 1).empty()) --count;
  if (count == 1 && field.cells.size() == 1) {
    Words words(text(0));
    for (auto word = words.next(); !word.empty(); word = words.next()) {
      add_number(field.column, word, place(0), line);
    }
  } else {
    for (size_t i = 0; i < count; ++i) add_number(field.column, text(i), place(i), line);
  }
}

void DelimitedRows::add_number(int column, std::string_view word, size_t cell, int64_t line) {
  const DType dtype = columns_[column].type.dtype;
  const auto refuse = [&](std::string_view cause) {
    throw InputError(fmt::format("cell {} has {} for input {}, which {}", cell + 1,
                                 word.empty() ? "nothing" : quote(shortened(word)),
                                 quote(columns_[column].name), cause));
  };
  const bool has_comma = std::ranges::count(word, ',') > 0;
  const bool has_point = std::ranges::count(word, '.') > 0;
  if ((has_comma || (has_point && is_integer(dtype))) && may_have_thousands(word)) {
    refuse("may mean thousands or decimals. Leave out a thousands mark, or use decimal points.");
  }
  const std::optional<double> number = number_in(word, separator_ != ',');
  if (!number && has_comma && columns_[column].lengths) {
    return refuse("needs a number. Part a cell's numbers by spaces, or write them as [4, 8].");
  }
  if (!number) return refuse(fmt::format("needs a number.{}", explain_lookalike(word, 1)));
  if (std::abs(*number) > largest_of(dtype)) refuse("cannot hold so large a number.");
  if (is_integer(dtype) && *number != static_cast<double>(static_cast<int64_t>(*number))) {
    refuse("needs a whole number.");
  }
  if (has_comma && !comma_line_) comma_line_ = line;
  if (has_point && !point_line_) point_line_ = line;
  if (has_point && !point_is_decimal_) point_is_decimal_ = !may_have_thousands(word);
  if (comma_line_ && point_line_) {
    refuse(fmt::format("is in doubt: line {} has a decimal comma, and line {} a point. Use one.",
                       *comma_line_, *point_line_));
  }
  numbers_[column].push_back(*number);
}

void DelimitedRows::check_count(int column) {
  const Column& input = columns_[column];
  const Shape& shape = input.type.shape;
  std::vector<double>& numbers = numbers_[column];
  const auto refuse = [&](const std::string& cause) {
    throw InputError(fmt::format("it has {} for input {}, {}",
                                 counted(std::ssize(numbers), "number"), quote(input.name), cause));
  };
  if (!input.lengths) {
    if (std::ssize(numbers) == shape.elements(1)) return;
    return refuse(fmt::format("which takes {}.", shape.elements(1)));
  }
  if (std::ssize(numbers) % shape.elements(2) != 0) {
    refuse(fmt::format("which takes {} for each position.", shape.elements(2)));
  }
  const int64_t positions = std::ssize(numbers) / shape.elements(2);
  std::vector<double>& lengths = numbers_[*input.lengths];
  if (lengths.empty()) lengths.push_back(static_cast<double>(positions));
  const auto length = static_cast<int64_t>(lengths[0]);
  // After a length that the file states, the rest is padding.
  const bool stated = std::ranges::count(layout_.fields, *input.lengths, &Field::column) > 0;
  if (stated && (length < 0 || length > positions)) {
    refuse(fmt::format("but {} is {}.", quote(columns_[*input.lengths].name), length));
  }
  if (!stated && length != positions) {
    refuse(fmt::format("but an input with the same lengths has {}.", counted(length, "position")));
  }
  if (length > shape[1]) {
    refuse(fmt::format("whose shape {} allows {}. Shorten the row, or raise that maximum.",
                       to_string(shape), shape.elements(1)));
  }
  numbers.resize(length * shape.elements(2));
}

}  // namespace sortie
