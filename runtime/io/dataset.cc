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
constexpr int64_t kElementsChecked = 1 << 18;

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
  explicit FileDataset(const DataRequest& request)
      : columns_(request.columns), language_model_(request.language_model) {
    for (const std::string& path : request.paths) add(open_data_file(path, request));
    if (language_model_) {
      const TensorType type{DType::kI64, {kBatch, files_[0].sequence_length}};
      columns_ = {{"input_ids", type}, {"targets", type}};
    }
    for (size_t i = 0; i < columns_.size(); ++i) readers_.emplace_back(window_bytes(i));
    if (std::ranges::any_of(files_, [](const DataFile& file) { return file.mask.has_value(); })) {
      mask_reader_.emplace(kWindowBytes);
      mask_row_.resize(files_[0].sequence_length);
      check_first_masks();
    }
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

  void read(int column, std::span<const int64_t> rows, std::byte* out) const override {
    const TensorType& type = columns_.at(column).type;
    if (columns_[column].lengths) return read_cut(column, rows, type.shape[1], out);
    const int64_t width = type.shape.elements(1);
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
      if (language_model_ && file.kind == DataFile::Kind::kTensors && column == kTargetsColumn) {
        labels_to_targets(file, {first, count}, out);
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
        readers_[column].read(file.file, file.columns[column], {row * type.shape.elements(1), real},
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
    if (language_model_ && !files_.empty() && file.sequence_length != files_[0].sequence_length) {
      throw InputError(about_file(
          file.file.path(),
          fmt::format("its rows have {}, but those of {} have {}. Pad them to one length.",
                      counted(file.sequence_length, "token"), printable(files_[0].file.path()),
                      files_[0].sequence_length)));
    }
    if (files_.size() >= kMostOpenFiles) file.file.release();
    starts_.push_back(starts_.back() + file.rows);
    files_.push_back(std::move(file));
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

  // Moves each row left by one. The last place and all padding are left with no target.
  void labels_to_targets(const DataFile& file, Range rows, std::byte* out) const {
    constexpr int64_t kWidth = sizeof kIgnoredLabel;
    const int64_t length = file.sequence_length;
    for (int64_t row = rows.begin; row < rows.end(); ++row, out += length * kWidth) {
      const int64_t tokens = file.mask ? unpadded_length<RunError>(file, row) : length;
      // Given labels are kept, as in transformers: the last token may have one in the padding.
      const int64_t targets = file.has_labels ? length - 1 : std::max<int64_t>(tokens - 1, 0);
      std::memmove(out, out + kWidth, targets * kWidth);
      for (int64_t i = targets; i < length; ++i) {
        std::memcpy(out + i * kWidth, &kIgnoredLabel, kWidth);
      }
      for (int64_t i = tokens; i < targets; ++i) {
        if (std::memcmp(out + i * kWidth, &kIgnoredLabel, kWidth) == 0) continue;
        throw RunError(describe(file, row) +
                       ": its labels count a prediction made from padding. "
                       "Set them to -100 where the attention_mask is 0.");
      }
    }
  }

  // Causal attention hides padding only if it comes after every token.
  template <typename Error>
  int64_t unpadded_length(const DataFile& file, int64_t row) const {
    mask_reader_->read(file.file, *file.mask, {row * file.sequence_length, file.sequence_length},
                       DType::kI64, reinterpret_cast<std::byte*>(mask_row_.data()));
    const auto padding = std::ranges::find(mask_row_, 0);
    if (std::any_of(padding, mask_row_.end(), [](int64_t flag) { return flag != 0; })) {
      throw Error(describe(file, row) +
                  ": its attention_mask has padding before a token, and the model would attend to "
                  "it. Pad on the right (padding_side=\"right\").");
    }
    return padding - mask_row_.begin();
  }

  void check_first_masks() const {
    int64_t budget = kElementsChecked;
    for (const DataFile& file : files_) {
      for (int64_t row = 0; file.mask && row < file.rows && budget > 0; ++row) {
        unpadded_length<InputError>(file, row);
        budget -= file.sequence_length;
      }
    }
  }

  template <typename Error>
  int64_t stored_length(const DataFile& file, int64_t row, int column) const {
    int64_t length = 0;
    readers_[column].read(file.file, file.columns[column], {row, 1}, DType::kI64,
                          reinterpret_cast<std::byte*>(&length));
    if (length >= 0 && length <= longest_[column]) return length;
    throw Error(fmt::format("{}: {} is {}, but a row has 0 to {} positions.", describe(file, row),
                            quote(columns_[column].name), length, longest_[column]));
  }

  void check_first_lengths(int column) const {
    int64_t budget = kElementsChecked;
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
  mutable std::optional<ArrayReader> mask_reader_;
  mutable std::vector<int64_t> mask_row_;
};

}  // namespace

void Dataset::read_cut(int column, std::span<const int64_t>, int64_t, std::byte*) const {
  throw RunError(fmt::format("input {} has lengths, which this kind of data cannot give.",
                             quote(columns().at(column).name)));
}

std::unique_ptr<Dataset> open_dataset(const DataRequest& request) {
  check_request(request);
  return std::make_unique<FileDataset>(request);
}

}  // namespace sortie
