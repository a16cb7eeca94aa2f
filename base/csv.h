// CSV as RFC 4180 has it, parsed by libcsv.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <streambuf>
#include <string>
#include <string_view>
#include <vector>

struct csv_parser;

namespace sortie {

// Without the spaces around it, of which some are invisible.
std::string_view trimmed(std::string_view text);

// Lines may end in LF, CRLF or CR. Its InputErrors leave the place to the caller.
class CsvReader {
 public:
  // If the separator is a space, any run of them is one.
  explicit CsvReader(char separator);

  bool next_line(std::streambuf& text);  // false at the end
  // Makes a row of the last line, and of those that its quotes span.
  void parse_row(std::streambuf& text);
  // For a whole row. Allocates nothing if it has been parsed before.
  void parse_row(std::string_view row);

  std::string_view line() const { return line_; }
  int64_t lines() const { return lines_; }
  int64_t line_end() const { return line_end_; }  // the offset after the last line's text
  // Trimmed, and without their quotes. After an error, those before it.
  std::span<const std::string_view> cells() const { return cells_; }

 private:
  void feed(std::string_view line);
  void finish_row(std::string_view problem);

  std::unique_ptr<csv_parser, void (*)(csv_parser*)> parser_;
  std::string line_;
  int64_t lines_ = 0;
  int64_t line_end_ = 0;
  int64_t offset_ = 0;
  bool within_row_ = false;
  std::string letters_;
  std::vector<size_t> ends_;  // of each cell, in letters_
  std::vector<std::string_view> cells_;
};

}  // namespace sortie
