#include "runtime/io/delimited_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <span>
#include <tuple>

#include "base/text.h"
#include "base/text_decoding.h"
#include "runtime/io/delimited_cells.h"
#include "sortie/errors.h"

namespace sortie {

struct DelimitedFile::Form {
  char separator = ',';
  int64_t lines_above = 0;  // the first row
  RowLayout layout = {};
};

namespace {

using Form = DelimitedFile::Form;

constexpr int kMostTitles = 20;
constexpr int kLinesSurveyed = 1000;
constexpr std::array<std::string_view, 5> kTotals{"Total", "TOTAL", "Totals", "Grand Total", "Sum"};

std::string about_line(const InputFile& file, int64_t line, std::string_view cause) {
  return fmt::format("line {} of {}: {}", line, printable(file.path()), cause);
}

// One pass over a file, whose errors name the line.
class Cursor {
 public:
  Cursor(const InputFile& file, char separator, int64_t lines_above)
      : file_(file), reader_(separator) {
    if (text_.open(file.path(), std::ios::in | std::ios::binary) == nullptr) {
      throw InputError(about_file(file.path(), "cannot open it again."));
    }
    while (lines() < lines_above && next_line()) continue;
  }

  bool next_line() { return reader_.next_line(text_); }

  // Passes over blank lines and bare separators. A lone "" is a row whose value is missing.
  bool next_row() {
    while (next_line()) {
      row_line_ = lines();
      row_begin_ = reader_.line_end() - std::ssize(line());
      blaming([&] { reader_.parse_row(text_); });
      if (std::ranges::count(cells(), "") < std::ssize(cells())) return true;
      if (cells().size() <= 1 && line().starts_with('"')) return true;
    }
    return false;
  }

  std::string_view line() const { return reader_.line(); }
  int64_t lines() const { return reader_.lines(); }
  Cells cells() const { return reader_.cells(); }
  int64_t row_line() const { return row_line_; }
  Range row_bytes() const { return {row_begin_, reader_.line_end() - row_begin_}; }

  template <typename Step>
  std::invoke_result_t<Step> blaming(Step step) const {
    try {
      return step();
    } catch (const InputError& error) {
      throw InputError(about_line(file_, row_line_, error.what()));
    }
  }

 private:
  const InputFile& file_;
  std::filebuf text_;
  CsvReader reader_;
  int64_t row_line_ = 0;
  int64_t row_begin_ = 0;
};

bool is_remark(std::string_view line) {
  if (line.starts_with('"')) line.remove_prefix(1);
  return line.starts_with("# ") || line.starts_with("sep=");  // Excel's hint
}

// The line of the first row that names inputs, if nothing above it could be data; and its width.
std::pair<int64_t, size_t> find_header(const InputFile& file, char separator,
                                       const Columns& columns) {
  Cursor cursor(file, separator, 0);
  for (int titles = 0; titles <= kMostTitles; ++titles) {
    try {
      if (!cursor.next_row()) break;
    } catch (const InputError&) {
      if (is_remark(cursor.line())) continue;
      break;
    }
    const bool parted =
        separator != ' ' || cursor.line().find_first_of("\t;,") == std::string::npos;
    if (parted && names_an_input(cursor.cells(), columns)) {
      return {cursor.row_line(), cursor.cells().size()};
    }
    if (!is_remark(cursor.line()) && std::ranges::any_of(cursor.cells(), starts_like_number)) break;
  }
  return {0, 0};
}

// For rows of numbers alone. A comma comes last, as it may be a decimal mark.
char separator_of_rows(const InputFile& file, int64_t above) {
  for (Cursor cursor(file, ',', above); cursor.next_line();) {
    for (const char mark : {'\t', ';', ',', '['}) {
      if (trimmed(cursor.line()).find(mark) != std::string::npos) return mark == '[' ? ',' : mark;
    }
    if (cursor.lines() > above + kLinesSurveyed) break;
  }
  return ' ';
}

int64_t leading_remarks(const InputFile& file) {
  Cursor cursor(file, ',', 0);
  while (cursor.next_line()) {
    const bool blank = cursor.line().find_first_not_of(" \t;,") == std::string::npos;
    if (!blank && !is_remark(cursor.line())) break;
  }
  return cursor.lines() - 1;
}

std::vector<size_t> cells_with_lists(const InputFile& file, char separator, int64_t above) {
  std::vector<size_t> lists;
  Cursor cursor(file, separator, above);
  while (lists.empty() && cursor.lines() < above + kLinesSurveyed && cursor.next_row()) {
    for (size_t cell = 0; cell < cursor.cells().size(); ++cell) {
      if (holds_list(cursor.cells()[cell])) lists.push_back(cell);
    }
  }
  return lists;
}

// pandas heads columns that have no names by 0, 1, 2, and makes all rows as wide.
void check_first_row(const InputFile& file, Cursor& cursor) {
  const auto refuse = [&, line = cursor.row_line()](std::string_view cause) {
    throw InputError(about_line(file, line, cause));
  };
  if (std::ranges::none_of(cursor.cells(), starts_like_number)) {
    refuse(fmt::format(
        "{} is neither a row of numbers nor a header that names an input. Name the columns after "
        "the inputs, delete a title, or replace each word and each class by its number.",
        quote(shortened(cursor.line()))));
  }
  const size_t width = cursor.cells().size();
  for (size_t cell = 0; cell < width; ++cell) {
    if (cursor.cells()[cell] != std::to_string(cell)) return;
  }
  if (!cursor.next_row() || cursor.cells().size() != width) return;
  if (width < 3 && cursor.line().find('.') == std::string::npos) return;
  refuse(
      "it counts from 0, so it may be a row, or the header that pandas gives to columns without "
      "names. Give the file a header that names the inputs.");
}

Form form_of(const InputFile& file, Columns& columns) {
  char separator = ',';
  int64_t header_line = 0;
  size_t width = 0;
  for (const char candidate : {',', ';', '\t', ' '}) {
    if (candidate == ' ' && width > 1) break;  // a title's words would pass for names
    const auto [line, cells] = find_header(file, candidate, columns);
    if (cells > width) std::tie(separator, header_line, width) = std::tie(candidate, line, cells);
  }
  const int64_t above = width > 0 ? header_line - 1 : leading_remarks(file);
  if (width < 2) separator = separator_of_rows(file, above);
  Cursor cursor(file, separator, above);
  if (!cursor.next_row()) return {separator, above};
  if (width == 0 && !heads_only_input(cursor.cells(), columns)) {
    check_first_row(file, cursor);
    return {separator, above,
            layout_without_header(columns, cells_with_lists(file, separator, above))};
  }
  // NumPy writes "# " before its header.
  const Cells header =
      cursor.cells().subspan(separator == ' ' && cursor.line().starts_with("# ") ? 1 : 0);
  const std::vector lists = cells_with_lists(file, separator, cursor.lines());
  return {separator, cursor.lines(),
          cursor.blaming([&] { return layout_from_header(header, columns, lists); })};
}

template <typename Number>
void write(std::span<const double> numbers, int64_t elements, std::byte* out) {
  auto* typed = reinterpret_cast<Number*>(out);
  const auto narrow = [](double number) { return static_cast<Number>(number); };
  std::fill(std::ranges::transform(numbers, typed, narrow).out, typed + elements, Number{0});
}

}  // namespace

DelimitedFile::DelimitedFile(const InputFile& file, Columns& columns)
    : DelimitedFile(file, columns, form_of(file, columns)) {}

DelimitedFile::DelimitedFile(const InputFile& file, const Columns& columns, const Form& form)
    : reader_(form.separator), rows_(columns, form.layout, form.separator) {
  bool ends_in_total = false;
  for (Cursor cursor(file, form.separator, form.lines_above); cursor.next_row();) {
    if (cursor.lines() > std::numeric_limits<uint32_t>::max()) {
      throw InputError(about_file(file.path(), "it has too many lines. Split it."));
    }
    cursor.blaming([&] { rows_.read(cursor.cells(), cursor.row_line()); });
    ends_in_total = !cursor.cells().empty() && std::ranges::count(kTotals, cursor.cells()[0]) > 0;
    const Range bytes = cursor.row_bytes();
    index_.push_back(
        {bytes.begin, static_cast<uint32_t>(bytes.size), static_cast<uint32_t>(cursor.row_line())});
    if (bytes.size > std::ssize(text_)) text_.resize(bytes.size);
  }
  if (index_.empty()) throw InputError(about_file(file.path(), "it has no row of numbers."));
  if (ends_in_total) {
    throw InputError(
        about_line(file, index_.back().line, "this last row seems to be a total. Delete it."));
  }
  if (const std::optional line = rows_.doubtful_line()) {
    throw InputError(about_line(file, *line,
                                "in this file, every point may as well part thousands. Leave out "
                                "thousands marks, or part the cells by commas."));
  }
}

void DelimitedFile::read(const InputFile& file, ArrayReader& reader, int64_t row, int column,
                         DType dtype, int64_t elements, std::byte* out) {
  const Entry& entry = index_[row];
  reader.read(file, {Encoding::kU8, 0, file.size()}, {entry.offset, entry.bytes}, DType::kU8,
              reinterpret_cast<std::byte*>(text_.data()));
  const auto is_sound = [&] {
    try {
      reader_.parse_row(std::string_view(text_.data(), entry.bytes));
      rows_.read(reader_.cells(), entry.line);
      return std::ssize(rows_.numbers(column)) <= elements;
    } catch (const InputError&) {
      return false;
    }
  };
  if (!is_sound()) {
    throw RunError(about_line(file, entry.line, "the file has changed since the run began."));
  }
  switch (dtype) {
    case DType::kI64:
      return write<int64_t>(rows_.numbers(column), elements, out);
    case DType::kI32:
      return write<int32_t>(rows_.numbers(column), elements, out);
    case DType::kF32:
      return write<float>(rows_.numbers(column), elements, out);
    default:
      return write<double>(rows_.numbers(column), elements, out);
  }
}

}  // namespace sortie
