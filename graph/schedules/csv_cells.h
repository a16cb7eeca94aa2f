// The syntax of a schedule file: from text to actions and their places.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/schedules/schedule.h"

namespace sortie {

struct CsvRow {
  struct Cell {
    Action action;
    int column = 0;  // from 1; the actions of an overlapped cell share it
  };
  int number = 0;  // from 1, as a spreadsheet counts
  std::vector<Cell> cells;
  std::vector<int> empty_columns;
};

// Leaves out blank rows, and the cells that Sortie derives itself. Throws InputError.
std::vector<CsvRow> read_csv_rows(std::string_view text, const std::string& path);

[[noreturn]] void refuse_cell(const std::string& path, int row, int column,
                              const std::string& cause);

}  // namespace sortie
