// One file of a dataset, whatever its format, as arrays of rows.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/array_reader.h"
#include "runtime/io/dataset.h"
#include "runtime/io/delimited_file.h"
#include "runtime/io/token_rows.h"

namespace sortie {

// Of DataRequest::language_model, after the ids.
inline constexpr int kTargetsColumn = 1;

struct DataFile {
  enum class Kind { kTensors, kTokens, kText, kDelimited };

  InputFile file;
  Kind kind = Kind::kTensors;
  int64_t rows = 0;
  std::vector<StoredArray> columns;
  int64_t sequence_length = 0;  // of tokens, text, and a language model's tensors
  RowMarks marks = {};          // of a language model's tensors
  std::unique_ptr<DelimitedFile> delimited = nullptr;  // instead of `columns`
};

// Finds the file's format and checks it against the request, whose `headings` it may set.
// Throws InputError.
DataFile open_data_file(const std::string& path, DataRequest& request);

}  // namespace sortie
