// Which columns of delimited text feed which input. docs/data.md states the rules.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/io/dataset.h"

namespace sortie {

using Cells = std::span<const std::string_view>;
using Columns = std::vector<DataRequest::Column>;

struct RowLayout {
  struct Field {
    int column = 0;
    std::vector<size_t> cells;  // in the order of its numbers
    bool open = false;          // it also takes the cells after the last column
  };
  std::vector<Field> fields;  // lengths come last, and only if the file has them
  size_t width = 0;           // 0 if no header or list has fixed the columns
  // Where columns are skipped, a row with one separator too many would fit unnoticed.
  std::optional<size_t> most_cells = std::nullopt;
};

bool names_an_input(Cells cells, const Columns& columns);
// Whether cells that name no input are a header all the same: of the only input's columns.
bool heads_only_input(Cells cells, const Columns& columns);

// `lists` are the cells in which some row has a list of numbers.
RowLayout layout_without_header(const Columns& columns, const std::vector<size_t>& lists);
// Keeps to the columns' `headings`, or sets them. Throws InputError without the file and the line.
RowLayout layout_from_header(Cells header, Columns& columns, const std::vector<size_t>& lists);

}  // namespace sortie
