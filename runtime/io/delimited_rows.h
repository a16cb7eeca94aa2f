// Which cells of a line feed which input. docs/sequences.md states the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/dataset.h"

namespace sortie {

// Its errors are InputErrors that leave the file and the line to the caller.
class DelimitedRows {
 public:
  explicit DelimitedRows(const std::vector<DataRequest::Column>& columns);

  // A file's form is found from its first lines, by these four in turn.
  bool is_heading(std::string_view line);  // a title or a header, if no row came before it
  void begin(char separator, std::string_view header);
  bool learn_from(std::string_view line, int64_t number);  // false until the form is certain
  void settle();

  // False for a line without cells. Allocates nothing for a line that it has read before.
  bool read(std::string_view line, int64_t number);
  // Of the last row. A column of lengths has one.
  std::span<const double> numbers(int column) const { return numbers_[column]; }

 private:
  using Column = DataRequest::Column;
  struct Field {
    int column;
    std::optional<size_t> cell;  // where the header names it
  };
  struct Shaped {  // a line, and how many cells it has
    int64_t line;
    size_t cells;
  };

  const Column& column_of(const Field& field) const { return columns_[field.column]; }
  bool is_wide(const Field& field) const;
  bool all_named() const;
  void place_by_header(const std::vector<std::string_view>& names);
  void place_wide_field(size_t cell);
  std::string describe_form() const;

  void read_cell_each();
  void read_spread(int64_t line);
  void check_alignment(int64_t line, bool has_gap);
  void add_number(const Field& field, std::string_view word, size_t cell);
  void check_count(const Field& field);

  std::vector<Column> columns_;
  std::vector<Field> fields_;  // in the file's order; lengths are counted, not read
  char separator_ = ',';
  size_t header_cells_ = 0;
  size_t skipped_cells_ = 0;  // at the start: a table's index
  bool cell_each_ = false;    // each input is one cell; else each number is
  int64_t learned_from_ = 0;  // the line that showed it
  std::optional<Shaped> first_;
  std::optional<Shaped> other_width_;
  std::optional<Shaped>
      gap_;  // empty cells pad its sequence, so that later cells keep their column

  std::vector<std::string_view> cells_;
  std::vector<std::vector<double>> numbers_;  // by column
};

}  // namespace sortie
