#include "runtime/io/array_reader.h"

#include <algorithm>
#include <iterator>

namespace sortie {
namespace {

// Copying this many bytes costs about as much as a system call.
constexpr int64_t kCallBytes = 8 << 10;

}  // namespace

void ArrayReader::read(const InputFile& file, const StoredArray& array, Range part, DType to,
                       std::byte* out) {
  const int64_t width = size_of(array.encoding);
  Range rest{array.offset + part.begin * width, part.size * width};
  if (rest.size >= kCallBytes && is_copy(array.encoding, to) && !holds(file, rest)) {
    return file.read(rest.begin, {out, static_cast<size_t>(rest.size)});
  }
  while (rest.size > 0) {
    const int64_t count = std::min(rest.size, std::ssize(window_)) / width;
    const Range bytes{rest.begin, count * width};
    if (!holds(file, bytes)) fill(file, array, bytes);
    convert(array.encoding, window_.data() + (bytes.begin - held_.begin), count, to, out);
    out += count * size_of(to);
    last_end_ = bytes.end();
    rest = {bytes.end(), rest.size - bytes.size};
  }
}

bool ArrayReader::holds(const InputFile& file, Range bytes) const {
  return &file == file_ && bytes.begin >= held_.begin && bytes.end() <= held_.end();
}

void ArrayReader::fill(const InputFile& file, const StoredArray& array, Range bytes) {
  const Range whole{array.offset, array.elements * size_of(array.encoding)};
  const int64_t gap = bytes.begin - last_end_;
  const bool same_file = &file == file_;
  if (same_file && whole.size <= std::ssize(window_)) {
    bytes = whole;
  } else if (same_file && gap >= 0 && gap <= kCallBytes) {
    bytes.size = std::min(std::ssize(window_), whole.end() - bytes.begin);
  }
  file_ = nullptr;  // a failed read leaves the window half overwritten
  file.read(bytes.begin, std::span(window_).first(bytes.size));
  file_ = &file;
  held_ = bytes;
}

}  // namespace sortie
