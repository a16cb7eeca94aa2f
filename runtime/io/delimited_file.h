#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/csv.h"
#include "runtime/io/array_reader.h"
#include "runtime/io/delimited_rows.h"

namespace sortie {

// Numbers as delimited text. Opening checks every row, and keeps only its place.
class DelimitedFile {
 public:
  // Keeps to the columns' `headings`, or sets them. Throws InputError that names the line.
  DelimitedFile(const InputFile& file, Columns& columns);

  int64_t rows() const { return std::ssize(index_); }
  int64_t line_of(int64_t row) const { return index_[row].line; }

  // Writes one column of a row, and zeros up to `elements`. Allocates nothing. Throws RunError.
  void read(const InputFile& file, ArrayReader& reader, int64_t row, int column, DType dtype,
            int64_t elements, std::byte* out);

  struct Form;  // what the first lines tell

 private:
  struct Entry {
    int64_t offset;
    uint32_t bytes;
    uint32_t line;
  };

  DelimitedFile(const InputFile& file, const Columns& columns, const Form& form);

  CsvReader reader_;
  DelimitedRows rows_;
  std::vector<Entry> index_;
  std::string text_;  // with room for the longest row
};

}  // namespace sortie
