#include "runtime/io/dataset.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/text.h"
#include "base/types.h"
#include "runtime/io/data_file.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kWindowBytes = 64 << 10;
constexpr int64_t kLargestHeldColumn = 4 << 20;
// How much of a dataset's masks and lengths is checked on opening. The rest is, as it is read.
constexpr int64_t kElementsChecked = 1 << 24;
constexpr int64_t kLengthsChecked = 1 << 18;

void check_request(const DataRequest& request) {
  if (request.paths.empty()) throw InputError("the data has no path. Add path: \"FILE\".");
  if (request.sequence_length.value_or(1) < 1) {
    throw InputError(fmt::format("data.sequence_length is {}, but must be at least 1.",
                                 *request.sequence_length));
  }
  if (request.language_model) return;
  if (request.columns.empty()) {
    throw InputError("the job has data, but its program has no input to feed.");
  }
  for (const DataRequest::Column& column : request.columns) {
    if (has_rows(column.type.shape)) continue;
    throw InputError(fmt::format("input {} has shape {}, which must start with -1, the batch.",
                                 quote(column.name), to_string(column.type.shape)));
  }
}

class FileDataset final : public Dataset {
 public:
  explicit FileDataset(DataRequest request) : language_model_(request.language_model) {
    for (const std::string& path : request.paths) add(open_data_file(path, request));
    columns_ = request.columns;
    if (language_model_) {
      const TensorType type{DType::kI64, {kBatch, model_width(request)}};
      columns_ = {{"input_ids", type}, {"targets", type}};
    }
    for (size_t i = 0; i < columns_.size(); ++i) readers_.emplace_back(window_bytes(i));
    for (const DataFile& file : files_) targets_.prepare(file.marks, file.sequence_length);
    check_first_targets();
    longest_.resize(columns_.size());
    for (const DataRequest::Column& column : columns_) {
      if (!column.lengths) continue;
      longest_[*column.lengths] = column.type.shape[1];
      check_first_lengths(*column.lengths);
    }
  }

  int64_t rows() const override { return starts_.back(); }
  const std::vector<DataRequest::Column>& columns() const override { return columns_; }

  bool is_text() const override {
    return std::ranges::count(files_, DataFile::Kind::kText, &DataFile::kind) > 0;
  }

  int64_t own_elements(int column) const override {
    return language_model_ ? widest_file().sequence_length
                           : columns_[column].type.shape.elements(1);
  }

  void read(int column, std::span<const int64_t> rows, std::byte* out) const override {
    const TensorType& type = columns_.at(column).type;
    if (columns_[column].lengths) return read_cut(column, rows, type.shape[1], out);
    const int64_t width = type.shape.elements(1);
    if (language_model_) return read_padded(column, rows, width, out);
    while (!rows.empty()) {
      const auto [file, first] = locate(rows[0]);
      const int64_t most = std::min(std::ssize(rows), file.rows - first);
      int64_t count = 1;
      if (file.delimited) {
        file.delimited->read(file.file, readers_[column], first, column, type.dtype, width, out);
      } else if (longest_[column] > 0) {
        const int64_t length = stored_length<RunError>(file, first, column);
        std::memcpy(out, &length, sizeof length);
      } else {
        while (count < most && rows[count] == rows[0] + count) ++count;
        readers_[column].read(file.file, file.columns[column], {first * width, count * width},
                              type.dtype, out);
      }
      out += count * width * size_of(type.dtype);
      rows = rows.subspan(count);
    }
  }

  // A file's own padding is never read: it may be no id at all.
  void read_cut(int column, std::span<const int64_t> rows, int64_t length,
                std::byte* out) const override {
    const TensorType& type = columns_.at(column).type;
    const int64_t room = length * type.shape.elements(2);
    for (const int64_t chosen : rows) {
      const auto [file, row] = locate(chosen);
      if (file.delimited) {
        file.delimited->read(file.file, readers_[column], row, column, type.dtype, room, out);
      } else {
        const int64_t stored = stored_length<RunError>(file, row, columns_[column].lengths.value());
        const int64_t real = std::min(stored, length) * type.shape.elements(2);
        const StoredArray& array = file.columns[column];
        readers_[column].read(file.file, array, {row * (array.elements / file.rows), real},
                              type.dtype, out);
        std::memset(out + real * size_of(type.dtype), 0, (room - real) * size_of(type.dtype));
      }
      out += room * size_of(type.dtype);
    }
  }

  std::string describe_row(int64_t row) const override {
    const auto [file, local] = locate(row);
    return describe(file, local);
  }

 private:
  struct Place {
    const DataFile& file;
    int64_t row;
  };

  static std::string describe(const DataFile& file, int64_t row) {
    if (file.delimited) {
      return fmt::format("line {} of {}", file.delimited->line_of(row),
                         printable(file.file.path()));
    }
    std::string text = fmt::format("row {} of {}", row, printable(file.file.path()));
    if (file.kind != DataFile::Kind::kTensors) {
      text += fmt::format(" ({} {} to {})", file.kind == DataFile::Kind::kText ? "bytes" : "tokens",
                          row * file.sequence_length, (row + 1) * file.sequence_length);
    }
    return text;
  }

  void add(DataFile file) {
    if (files_.size() >= kMostOpenFiles) file.file.release();
    starts_.push_back(starts_.back() + file.rows);
    files_.push_back(std::move(file));
  }

  const DataFile& widest_file() const {
    return *std::ranges::max_element(files_, {}, &DataFile::sequence_length);
  }

  int64_t model_width(const DataRequest& request) const {
    const DataFile& widest = widest_file();
    const int64_t stated = request.sequence_length.value_or(widest.sequence_length);
    const auto is_cut = [](const DataFile& file) { return file.kind != DataFile::Kind::kTensors; };
    if (widest.sequence_length > stated && !request.least_width &&
        std::ranges::none_of(files_, is_cut)) {
      throw InputError(about_file(
          widest.file.path(),
          fmt::format("its rows have {0} tokens, but data.sequence_length is {1}, and rows are "
                      "never cut. Leave that out, or set it to {0}.",
                      widest.sequence_length, stated)));
    }
    return std::max({widest.sequence_length, stated, request.least_width.value_or(0)});
  }

  // A small column fits its window whole, so that even shuffled rows cost no system calls.
  int64_t window_bytes(size_t column) const {
    const DataFile& file = files_[0];
    const int64_t bytes =
        file.delimited ? file.file.size()
                       : file.columns[column].elements * size_of(file.columns[column].encoding);
    return files_.size() == 1 && bytes <= kLargestHeldColumn ? bytes : kWindowBytes;
  }

  Place locate(int64_t row) const {
    if (row < 0 || row >= rows()) throw std::out_of_range(fmt::format("no data row {}", row));
    const auto index = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
    return {files_[index], row - starts_[index]};
  }

  // Attention is causal, so no token sees the padding after it.
  void read_padded(int column, std::span<const int64_t> rows, int64_t width, std::byte* out) const {
    auto* tokens = reinterpret_cast<int64_t*>(out);
    for (const int64_t chosen : rows) {
      const auto [file, row] = locate(chosen);
      read_tokens<RunError>(file, row, column, tokens);
      std::fill(tokens + file.sequence_length, tokens + width,
                column == kTargetsColumn ? kIgnoredLabel : 0);
      tokens += width;
    }
  }

  template <typename Error>
  void read_tokens(const DataFile& file, int64_t row, int column, int64_t* out) const {
    const int64_t length = file.sequence_length;
    readers_[column].read(file.file, file.columns[column], {row * length, length}, DType::kI64,
                          reinterpret_cast<std::byte*>(out));
    if (column != kTargetsColumn || file.kind != DataFile::Kind::kTensors) return;
    const std::string_view fault =
        targets_.make(file.file, file.marks, row, {out, static_cast<size_t>(length)});
    if (!fault.empty()) throw Error(fmt::format("{}: {}", describe(file, row), fault));
  }

  void check_first_targets() const {
    for (const DataFile& file : files_) {
      if (file.marks.empty()) continue;
      const int64_t rows = kElementsChecked / std::ssize(files_) / file.sequence_length + 1;
      std::vector<int64_t> targets(file.sequence_length);
      for (int64_t row = 0; row < std::min(rows, file.rows); ++row) {
        read_tokens<InputError>(file, row, kTargetsColumn, targets.data());
      }
    }
  }

  template <typename Error>
  int64_t stored_length(const DataFile& file, int64_t row, int column) const {
    int64_t length = 0;
    readers_[column].read(file.file, file.columns[column], {row, 1}, DType::kI64,
                          reinterpret_cast<std::byte*>(&length));
    int64_t longest = longest_[column];
    for (size_t i = 0; i < columns_.size(); ++i) {
      if (columns_[i].lengths != column) continue;
      const int64_t position = std::max<int64_t>(columns_[i].type.shape.elements(2), 1);
      longest = std::min(longest, file.columns[i].elements / file.rows / position);
    }
    if (length >= 0 && length <= longest) return length;
    throw Error(fmt::format("{}: {} is {}, but a row has 0 to {} positions.", describe(file, row),
                            quote(columns_[column].name), length, longest));
  }

  void check_first_lengths(int column) const {
    int64_t budget = kLengthsChecked;
    for (const DataFile& file : files_) {
      for (int64_t row = 0; !file.delimited && row < file.rows && budget > 0; ++row, --budget) {
        stored_length<InputError>(file, row, column);
      }
    }
  }

  std::vector<DataRequest::Column> columns_;
  std::vector<int64_t> longest_;  // by column: the most that one of lengths may say; else 0
  bool language_model_;
  std::vector<DataFile> files_;
  std::vector<int64_t> starts_{0};  // each file's first row, then the total

  mutable std::vector<ArrayReader> readers_;  // by column
  mutable RowTargets targets_;
};

}  // namespace

std::unique_ptr<Dataset> open_dataset(const DataRequest& request) {
  check_request(request);
  return std::make_unique<FileDataset>(request);
}

}  // namespace sortie
