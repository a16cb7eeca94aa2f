#include "runtime/io/delimited_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <span>

#include "base/text.h"
#include "base/text_decoding.h"
#include "runtime/io/delimited_cells.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kLongestLine = 64 << 20;
constexpr int kMostHeadings = 20;
constexpr int kLinesSearchedForSeparator = 100;

std::string about_line(const InputFile& file, int64_t line, std::string_view cause) {
  return fmt::format("line {} of {}: {}", line, printable(file.path()), cause);
}

// Walks the lines of a file, or of its decoded text. They may end in LF, CRLF or CR.
class Lines {
 public:
  Lines(const InputFile& file, const std::optional<std::string>& decoded)
      : file_(file), unread_(decoded ? 0 : file.size()) {
    if (decoded) rest_ = *decoded;
  }

  bool next() {
    size_t end = end_of_line();
    // A CR at the end of a block may be half of a CRLF.
    for (; end + 1 >= rest_.size() && unread_ > 0; end = end_of_line()) read_block();
    if (rest_.empty()) return false;
    text_ = rest_.substr(0, end);
    offset_ = passed_;
    const size_t size = rest_.substr(end).starts_with("\r\n") ? end + 2 : end + 1;
    rest_.remove_prefix(std::min(size, rest_.size()));
    passed_ += static_cast<int64_t>(size);
    if (++number_ > std::numeric_limits<uint32_t>::max()) refuse("too many lines. Split the file.");
    return true;
  }

  std::string_view text() const { return text_; }
  int64_t offset() const { return offset_; }
  int64_t number() const { return number_; }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError(about_line(file_, number_, cause));
  }

 private:
  size_t end_of_line() const {
    const auto ends = [](char letter) { return letter == '\n' || letter == '\r'; };
    return std::ranges::find_if(rest_, ends) - rest_.begin();
  }

  void read_block() {
    const int64_t kept = std::ssize(rest_);
    if (kept > kLongestLine) {
      throw InputError(about_line(file_, number_ + 1,
                                  fmt::format("it is longer than {}. Is this the right file?",
                                              format_bytes(kLongestLine))));
    }
    const int64_t bytes = std::min(unread_, std::max(kBlockBytes, kept));
    block_.erase(0, block_.size() - kept);
    block_.resize(kept + bytes);
    file_.read(file_.size() - unread_, std::as_writable_bytes(std::span(block_)).subspan(kept));
    unread_ -= bytes;
    rest_ = block_;
  }

  const InputFile& file_;
  int64_t unread_;
  std::string block_;
  std::string_view rest_;
  int64_t passed_ = 0;
  std::string_view text_;
  int64_t offset_ = 0;
  int64_t number_ = 0;
};

DelimitedRows rows_for(const InputFile& file, const std::vector<DataRequest::Column>& columns) {
  try {
    return DelimitedRows(columns);
  } catch (const InputError& error) {
    throw InputError(about_file(file.path(), error.what()));
  }
}

template <typename Number>
void write(std::span<const double> numbers, int64_t elements, std::byte* out) {
  auto* typed = reinterpret_cast<Number*>(out);
  const auto narrow = [](double number) { return static_cast<Number>(number); };
  std::fill(std::ranges::transform(numbers, typed, narrow).out, typed + elements, Number{0});
}

}  // namespace

DelimitedFile::DelimitedFile(const InputFile& file, const std::vector<DataRequest::Column>& columns)
    : rows_(rows_for(file, columns)) {
  if (is_wide_text(file.head())) {
    std::string bytes(file.size(), '\0');
    file.read(0, std::as_writable_bytes(std::span(bytes)));
    decoded_ = decode_text(bytes, file.path());
  }
  const int64_t first = learn_form(file);
  for (Lines lines(file, decoded_); lines.next();) {
    try {
      if (lines.number() < first || !rows_.read(lines.text(), lines.number())) continue;
    } catch (const InputError& error) {
      lines.refuse(error.what());
    }
    index_.push_back({lines.offset(), static_cast<uint32_t>(lines.text().size()),
                      static_cast<uint32_t>(lines.number())});
    if (lines.text().size() > line_.size()) line_.resize(lines.text().size());
  }
  if (index_.empty()) throw InputError(about_file(file.path(), "it has no row of numbers."));
}

// Gives the line of the first row.
int64_t DelimitedFile::learn_form(const InputFile& file) {
  Lines lines(file, decoded_);
  std::string header;
  int64_t header_line = 0;
  int64_t most_names = 0;
  int64_t first_heading = 0;
  for (int headings = 0;;) {
    const bool more = headings <= kMostHeadings && lines.next();
    if (!more && headings == 0) return lines.number() + 1;
    if (!more) {
      throw InputError(
          about_line(file, first_heading,
                     "no row of numbers follows. Replace each word and each class by its number."));
    }
    if (lines.text().find_first_not_of(" \t,;\"") == std::string_view::npos) continue;
    const std::optional<int64_t> names = rows_.names_in_heading(lines.text());
    if (!names) break;
    if (headings++ == 0) first_heading = lines.number();
    if (*names < most_names) continue;  // a line of units, or a comment
    most_names = *names;
    header = lines.text();
    header_line = lines.number();
  }
  const int64_t first = lines.number();
  std::optional<char> separator = separator_in(lines.text());
  while (!separator && lines.number() < first + kLinesSearchedForSeparator && lines.next()) {
    separator = separator_in(lines.text());
  }
  const auto blaming_header = [&](auto step) {
    try {
      step();
    } catch (const InputError& error) {
      throw InputError(about_line(file, header_line, error.what()));
    }
  };
  blaming_header([&] { rows_.begin(separator.value_or(' '), header); });
  for (Lines again(file, decoded_); again.next();) {
    if (again.number() >= first && rows_.learn_from(again.text(), again.number())) break;
  }
  blaming_header([&] { rows_.settle(); });
  return first;
}

void DelimitedFile::read(const InputFile& file, ArrayReader& reader, int64_t row, int column,
                         DType dtype, int64_t elements, std::byte* out) {
  const Entry& entry = index_[row];
  if (!decoded_) {
    reader.read(file, {Encoding::kU8, 0, file.size()}, {entry.offset, entry.bytes}, DType::kU8,
                reinterpret_cast<std::byte*>(line_.data()));
  }
  const std::string_view text(decoded_ ? decoded_->data() + entry.offset : line_.data(),
                              entry.bytes);
  const auto is_sound = [&] {
    try {
      return rows_.read(text, entry.line) && std::ssize(rows_.numbers(column)) <= elements;
    } catch (const InputError&) {
      return false;
    }
  };
  if (!is_sound()) {
    throw RunError(about_line(file, entry.line, "the file has changed since the run began."));
  }
  switch (dtype) {
    case DType::kI64:
      return write<int64_t>(rows_.numbers(column), elements, out);
    case DType::kI32:
      return write<int32_t>(rows_.numbers(column), elements, out);
    case DType::kF32:
      return write<float>(rows_.numbers(column), elements, out);
    default:
      return write<double>(rows_.numbers(column), elements, out);
  }
}

}  // namespace sortie
