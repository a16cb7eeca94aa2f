// From the cells of a row to the numbers of each input.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/delimited_header.h"

namespace sortie {

// Its errors are InputErrors that leave the file and the line to the caller.
class DelimitedRows {
 public:
  DelimitedRows(Columns columns, RowLayout layout, char separator);

  // Allocates nothing for a row that it has read before.
  void read(Cells cells, int64_t line);
  // Of the last row. A column of lengths has one.
  std::span<const double> numbers(int column) const { return numbers_[column]; }

  // Among semicolons, "1.500" is as often thousands. The first line with such a number, unless
  // another has shown that the point is decimal.
  std::optional<int64_t> doubtful_line() const {
    return separator_ == ';' && !point_is_decimal_ ? point_line_ : std::nullopt;
  }

 private:
  using Field = RowLayout::Field;
  struct Shaped {  // a line, and how many cells it has
    int64_t line;
    size_t cells;
  };

  size_t spread(Cells cells, int64_t line);
  void check_alignment(Shaped shaped, bool has_gap);
  void read_field(const Field& field, Cells cells, int64_t line);
  void add_number(int column, std::string_view word, size_t cell, int64_t line);
  void check_count(int column);

  Columns columns_;
  RowLayout layout_;
  char separator_;
  std::vector<std::vector<double>> numbers_;  // by column

  std::optional<Shaped> first_;
  std::optional<Shaped> other_width_;
  std::optional<Shaped> gap_;  // empty cells pad its sequence, so later cells keep their column
  std::optional<int64_t> comma_line_;  // the first with that decimal mark
  std::optional<int64_t> point_line_;
  bool point_is_decimal_ = false;
};

}  // namespace sortie
