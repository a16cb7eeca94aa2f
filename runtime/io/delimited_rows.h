// Which cells of a line feed which input. docs/sequences.md states the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/dataset.h"
#include "runtime/io/delimited_header.h"

namespace sortie {

// Its errors are InputErrors that leave the file and the line to the caller.
class DelimitedRows {
 public:
  explicit DelimitedRows(const std::vector<DataRequest::Column>& columns);

  // A file's form is found from its first lines, by these four in turn.
  // For a title or a header, if no row came before it: how many inputs it names.
  std::optional<int64_t> names_in_heading(std::string_view line);
  void begin(char separator, std::string_view header);
  bool learn_from(std::string_view line, int64_t number);  // false until the form is certain
  void settle();

  // False for a line without cells. Allocates nothing for a line that it has read before.
  bool read(std::string_view line, int64_t number);
  // Of the last row. A column of lengths has one.
  std::span<const double> numbers(int column) const { return numbers_[column]; }

 private:
  using Column = DataRequest::Column;
  enum class Form { kUnknown, kCellPerInput, kCellPerNumber };
  struct Field {
    int column = 0;
    Range cells;          // its columns; none until it has been placed
    int64_t skipped = 0;  // other columns just before them
  };
  struct Shaped {  // a line, and how many cells it has
    int64_t line;
    size_t cells;
  };

  const Column& column_of(const Field& field) const { return columns_[field.column]; }
  bool is_wide(const Field& field) const;
  Field* unplaced_field();
  void claim_names();
  void place_wide_field(int64_t cell);
  void place_unnamed(const DelimitedHeader& header, Field& field);
  std::string describe_form() const;

  void read_cell_each();
  void read_spread(int64_t line);
  void check_alignment(int64_t line, bool has_gap);
  void add_number(const Field& field, std::string_view word, size_t cell);
  void check_count(const Field& field);

  std::vector<Column> columns_;
  std::vector<Field> fields_;  // in the file's order; lengths are counted, not read
  char separator_ = ',';
  std::optional<DelimitedHeader> header_;  // if it names an input
  int64_t width_ = 0;                      // in columns
  Form form_ = Form::kUnknown;
  int64_t learned_from_ = 0;  // the line that showed it
  std::optional<Shaped> first_;
  std::optional<Shaped> other_width_;
  std::optional<Shaped> gap_;  // empty cells pad its sequence, so later cells keep their column

  std::vector<std::string_view> cells_;
  std::vector<std::vector<double>> numbers_;  // by column
};

}  // namespace sortie
