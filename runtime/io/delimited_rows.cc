#include "runtime/io/delimited_rows.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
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

// A spreadsheet writes "#N/A" or "#REF!" where a number has failed.
bool starts_with_number(std::string_view cell) {
  if (cell == "[]" || cell == "#N/A" ||
      (cell.starts_with('#') && (cell.ends_with('!') || cell.ends_with('?')))) {
    return true;
  }
  return number_in(Words(cell).next(), true).has_value();
}

bool holds_several(std::string_view cell) {
  Words words(cell);
  return words.is_list() || (number_in(words.next(), true) && number_in(words.next(), true));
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
    fields_.push_back({.column = id});
    sequences += column.lengths ? 1 : 0;
  }
  if (sequences > 1) form_ = Form::kCellPerInput;  // nothing else would tell where one ends
}

bool DelimitedRows::is_wide(const Field& field) const {
  return column_of(field).lengths || column_of(field).type.shape.elements(1) > 1;
}

DelimitedRows::Field* DelimitedRows::unplaced_field() {
  const auto found = std::ranges::find(fields_, 0, [](auto& field) { return field.cells.size; });
  return found == fields_.end() ? nullptr : &*found;
}

std::optional<int64_t> DelimitedRows::names_in_heading(std::string_view line) {
  split_cells(line, separator_in(line).value_or(','), cells_);
  const int64_t names = std::ranges::count_if(cells_, [&](std::string_view cell) {
    const auto same = [&](std::string_view name) { return same_name(cell, name); };
    return std::ranges::any_of(columns_, same, &Column::name) ||
           std::ranges::any_of(kLabelNames, same);
  });
  if (names == 0 && std::ranges::any_of(cells_, starts_with_number)) return std::nullopt;
  return names;
}

void DelimitedRows::begin(char separator, std::string_view header) {
  separator_ = separator;
  split_cells(header, separator, cells_);
  claim_names();
  if (form_ != Form::kUnknown) return;
  const Field* const unnamed = unplaced_field();
  const bool numbered = header_ && unnamed != nullptr && is_wide(*unnamed) && header_->series();
  if (separator == ' ' || numbered) form_ = Form::kCellPerNumber;
}

// One input may go unnamed, as the ids do under "label,w1,w2".
void DelimitedRows::claim_names() {
  DelimitedHeader header(cells_);
  for (const Column& column : columns_) header.claim(column.name);  // lengths too
  const auto narrow = std::ranges::count_if(fields_, [&](auto& field) { return !is_wide(field); });
  std::vector<std::string> unnamed;
  for (Field& field : fields_) {
    std::optional<Range> cells = header.claim(column_of(field).name);
    for (const std::string_view name : kLabelNames) {
      if (!cells && narrow == 1 && !is_wide(field)) cells = header.claim(name);
    }
    field.cells = cells.value_or(Range{});
    if (!cells) unnamed.push_back(quote(column_of(field).name));
  }
  if (unnamed.size() == fields_.size()) return;
  if (unnamed.size() > 1) {
    throw InputError(fmt::format("the header names some inputs, but not {}. Name all but one.",
                                 join(unnamed, " or ")));
  }
  header_ = std::move(header);
}

bool DelimitedRows::learn_from(std::string_view line, int64_t number) {
  if (form_ != Form::kUnknown) return true;
  split_cells(line, separator_, cells_);
  if (std::ssize(cells_) > std::max(std::ssize(fields_), header_ ? header_->size() : 0)) {
    form_ = Form::kCellPerNumber;
    return true;
  }
  const auto several = std::ranges::find_if(cells_, holds_several);
  if (several == cells_.end()) return false;
  form_ = Form::kCellPerInput;
  learned_from_ = number;
  place_wide_field(several - cells_.begin());
  return true;
}

// If only one input can have several numbers, the cell that has them is its own.
void DelimitedRows::place_wide_field(int64_t cell) {
  const auto wide = [&](const Field& field) { return is_wide(field); };
  if (std::ranges::count_if(fields_, wide) != 1) return;
  const auto found = std::ranges::find_if(fields_, wide);
  if (header_) {
    if (found->cells.size == 0 && header_->is_free(cell)) found->cells = {cell, 1};
    return;
  }
  const Field field = *found;
  fields_.erase(found);
  fields_.insert(fields_.begin() + cell, field);
}

void DelimitedRows::settle() {
  if (!header_) {
    for (Field& field : fields_) field.cells = {width_++, 1};
    return;
  }
  if (Field* const unnamed = unplaced_field()) place_unnamed(*header_, *unnamed);
  std::ranges::sort(fields_, {}, [](auto& field) { return field.cells.begin; });
  const auto has_one_column = [](const Field& field) { return field.cells.size == 1; };
  if (form_ == Form::kUnknown && std::ranges::all_of(fields_, has_one_column)) {
    form_ = Form::kCellPerInput;
  }
  for (Field& field : fields_) {
    field.skipped = field.cells.begin - width_;
    // A narrow input does not own the nameless columns after it.
    if (!is_wide(field)) field.cells.size = 1;
    width_ = field.cells.end();
  }
  width_ = std::max(width_, header_->size());
}

void DelimitedRows::place_unnamed(const DelimitedHeader& header, Field& field) {
  const Column& column = column_of(field);
  const int64_t numbers = form_ == Form::kCellPerInput ? 1 : column.type.shape.elements(1);
  const auto fits = [&](Range cells) {
    return cells.size == numbers || (column.lengths && form_ != Form::kCellPerInput);
  };
  const std::optional<Range> series = header.series();
  field.cells = series && fits(*series) ? *series : header.rest(column.name);
  if (field.cells.size == 1 || fits(field.cells)) return;
  throw InputError(fmt::format(
      "the header leaves {} for input {}, which takes {}. Give its first column that name, or "
      "remove the others.",
      counted(field.cells.size, "column"), quote(column.name), numbers));
}

std::string DelimitedRows::describe_form() const {
  std::vector<std::string> names;
  names.reserve(fields_.size());
  for (const Field& field : fields_) names.push_back(quote(column_of(field).name));
  return fmt::format(" A row of this file is {}, with a cell for each {}{}.",
                     join(names, ", then "), form_ == Form::kCellPerInput ? "input" : "number",
                     learned_from_ > 0 ? fmt::format(", as on line {}", learned_from_) : "");
}

bool DelimitedRows::read(std::string_view line, int64_t number) {
  split_cells(line, separator_, cells_);
  if (cells_.empty()) return false;
  for (std::vector<double>& numbers : numbers_) numbers.clear();
  form_ == Form::kCellPerInput ? read_cell_each() : read_spread(number);
  for (const Field& field : fields_) check_count(field);
  return true;
}

void DelimitedRows::read_cell_each() {
  if (std::ssize(cells_) > width_) {
    throw InputError(fmt::format("it has {}, but should have {}.{}",
                                 counted(std::ssize(cells_), "cell"), width_, describe_form()));
  }
  for (const Field& field : fields_) {
    const auto cell = static_cast<size_t>(field.cells.begin);
    Words words(cell < cells_.size() ? cells_[cell] : "");
    for (auto word = words.next(); !word.empty(); word = words.next()) {
      add_number(field, word, cell);
    }
  }
}

// A sequence takes the cells that the other columns leave, unless the header says where it ends.
void DelimitedRows::read_spread(int64_t line) {
  const int64_t trailing = width_ - fields_.back().cells.end();
  int64_t spare = std::ssize(cells_) - trailing;
  for (const Field& field : fields_) {
    spare -= field.skipped;
    if (!column_of(field).lengths) spare -= column_of(field).type.shape.elements(1);
  }
  int64_t cell = 0;
  for (const Field& field : fields_) {
    const Column& column = column_of(field);
    const bool bounded = field.cells.size > 1 && field.cells.end() < width_;
    int64_t count = column.type.shape.elements(1);
    if (column.lengths) count = bounded ? field.cells.size : std::max<int64_t>(spare, 0);
    cell += field.skipped;
    const int64_t next = std::max(cell, std::min(cell + count, std::ssize(cells_)));
    int64_t end = next;
    if (column.lengths) {
      while (end > cell && cells_[end - 1].empty()) --end;
      if (!bounded) check_alignment(line, end < next);
    }
    for (; cell < end; ++cell) add_number(field, cells_[cell], cell);
    cell = next;
  }
  if (cell + trailing >= std::ssize(cells_)) return;
  throw InputError(fmt::format("it has {}, but should have {}.{}",
                               counted(std::ssize(cells_), "cell"), cell + trailing,
                               describe_form()));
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
  if (!number && column.lengths && word.find(',') != std::string_view::npos) {
    return refuse("needs a number. Part a cell's numbers by spaces, or write them as [4, 8].");
  }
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
