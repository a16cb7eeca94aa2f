#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/array_reader.h"
#include "runtime/io/dataset.h"
#include "runtime/io/delimited_rows.h"

namespace sortie {

// Numbers as delimited text, a row to a line. Opening checks every row, and keeps only its place.
class DelimitedFile {
 public:
  // Throws InputError that names the line.
  DelimitedFile(const InputFile& file, const std::vector<DataRequest::Column>& columns);

  int64_t rows() const { return std::ssize(index_); }
  int64_t line_of(int64_t row) const { return index_[row].line; }

  // Writes one column of a row, and zeros up to `elements`. Allocates nothing. Throws RunError.
  void read(const InputFile& file, ArrayReader& reader, int64_t row, int column, DType dtype,
            int64_t elements, std::byte* out);

 private:
  struct Entry {
    int64_t offset;
    uint32_t bytes;
    uint32_t line;
  };

  int64_t learn_form(const InputFile& file);

  DelimitedRows rows_;
  std::optional<std::string> decoded_;  // of a file in UTF-16, which is held in memory
  std::vector<Entry> index_;
  std::string line_;  // with room for the longest
};

}  // namespace sortie
