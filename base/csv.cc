#include "base/csv.h"

#include <csv.h>
#include <fmt/core.h>

#include <array>
#include <cstdio>
#include <utility>

#include "base/text.h"
#include "base/text_decoding.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr size_t kLongestRow = 64 << 20;
constexpr size_t kMostCells = 1 << 21;
constexpr size_t kBufferStep = 4096;

void destroy(csv_parser* parser) {
  csv_free(parser);
  delete parser;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::array<std::string_view, 7> kSpaces{" ",      "\t",     "\r",          "\n",
                                                    "\u00a0", "\u200b", kByteOrderMark};
  const auto is_plain = [](char letter) { return letter > ' ' && letter <= '~'; };
  for (size_t before = 0; before != text.size() && !text.empty();) {
    if (is_plain(text.front()) && is_plain(text.back())) break;
    before = text.size();
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

// Unless it is strict, libcsv lets a stray quote swallow the rows after it.
CsvReader::CsvReader(char separator) : parser_(new csv_parser, destroy) {
  csv_init(parser_.get(), CSV_STRICT | CSV_REPALL_NL);
  csv_set_delim(parser_.get(), separator);
  csv_set_blk_size(parser_.get(), kBufferStep);
}

// A line that is too long is cut here, and refused when it is parsed.
bool CsvReader::next_line(std::streambuf& text) {
  line_.clear();
  int letter = text.sbumpc();
  if (letter == EOF) return false;
  for (; letter != EOF && letter != '\n' && letter != '\r'; letter = text.sbumpc()) {
    if (line_.size() <= kLongestRow + kByteOrderMark.size()) line_ += static_cast<char>(letter);
    ++offset_;
  }
  line_end_ = offset_++;
  if (letter == '\r' && text.sgetc() == '\n' && text.sbumpc() != EOF) ++offset_;
  if (line_.starts_with(kByteOrderMark)) line_.erase(0, kByteOrderMark.size());
  ++lines_;
  return true;
}

void CsvReader::parse_row(std::streambuf& text) {
  feed(line_);
  while (within_row_ && next_line(text)) feed(line_);
  finish_row(within_row_ ? "this quote is never closed." : "");
}

void CsvReader::parse_row(std::string_view row) {
  feed(row);
  finish_row(within_row_ ? "this quote is never closed." : "");
}

void CsvReader::feed(std::string_view line) {
  if (!std::exchange(within_row_, true)) {
    letters_.clear();
    ends_.clear();
  }
  const auto on_cell = [](void* letters, size_t size, void* reader) {
    auto& self = *static_cast<CsvReader*>(reader);
    if (self.ends_.size() > kMostCells) return;
    if (size == 0 && csv_get_delim(self.parser_.get()) == ' ') return;
    self.letters_ += trimmed({static_cast<const char*>(letters), size});
    self.ends_.push_back(self.letters_.size());
  };
  const auto on_row = [](int /*line_end*/, void* reader) {
    static_cast<CsvReader*>(reader)->within_row_ = false;
  };
  const auto parse = [&](std::string_view text) {
    return csv_parse(parser_.get(), text.data(), text.size(), on_cell, on_row, this) == text.size();
  };
  if (line.find('\0') != std::string_view::npos) {
    finish_row(fmt::format("it has a zero byte, so {}", kNotText));
  }
  const bool fits = letters_.size() + parser_->entry_pos + line.size() <= kLongestRow;
  if (fits && !(parse(line) && parse("\n"))) {
    finish_row(
        "a quote stands within a cell. Put that cell in quotes, and double each quote in it.");
  }
  if (!fits || ends_.size() > kMostCells) {
    finish_row(fmt::format("this row is too large: it may have {} and {} cells.",
                           format_bytes(kLongestRow), kMostCells));
  }
}

void CsvReader::finish_row(std::string_view problem) {
  cells_.clear();
  for (size_t begin = 0; const size_t end : ends_) {
    cells_.push_back(std::string_view(letters_).substr(begin, end - begin));
    begin = end;
  }
  within_row_ = false;
  if (problem.empty()) return;
  csv_fini(parser_.get(), nullptr, nullptr, nullptr);  // forgets the row
  throw InputError(std::string(problem));
}

}  // namespace sortie
