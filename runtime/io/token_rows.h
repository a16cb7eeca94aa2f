// What the tensors beside a language model's `input_ids` say about its rows, in the sense that
// transformers and TRL give them. Each is honoured or refused.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/array_reader.h"

namespace sortie {

enum class RowMark { kLabels, kAttention, kPositions, kCompletion, kAssistant };

struct StoredMark {
  RowMark mark;
  StoredArray array;
};
using RowMarks = std::vector<StoredMark>;

// Throws InputError for any other tensor.
RowMark mark_named(const InputFile& file, const std::string& name);

// Turns a row's labels, or its ids, into what each place should predict.
class RowTargets {
 public:
  // For each file, before its rows are read.
  void prepare(const RowMarks& marks, int64_t length);

  // Gives the cause if the row cannot be honoured, and else nothing. Allocates nothing.
  std::string_view make(const InputFile& file, const RowMarks& marks, int64_t row,
                        std::span<int64_t> labels);

 private:
  std::vector<ArrayReader> readers_;  // by a mark's place among its file's
  std::vector<int64_t> values_;
};

}  // namespace sortie
