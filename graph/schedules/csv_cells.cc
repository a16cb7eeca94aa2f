#include "graph/schedules/csv_cells.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <optional>
#include <sstream>

#include "base/csv.h"
#include "base/text.h"
#include "base/text_decoding.h"
#include "graph/schedules/playback.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int kLargestNumber = (1 << 16) - 1;
constexpr size_t kMostActions = 1 << 21;
constexpr size_t kMostCells = 1 << 24;
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kOverlapEnd = ")OVERLAP_F_B";
constexpr std::array kKinds{Action::kForward, Action::kBackward, Action::kInput, Action::kWeight};
constexpr std::array kTransfers{"SEND_F", "RECV_F",      "SEND_B",
                                "RECV_B", "WAIT_SEND_F", "WAIT_SEND_B"};
constexpr std::array kShardings{"UNSHARD", "RESHARD", "REDUCE_GRAD", "WAIT_REDUCE_GRAD"};

std::string tidy(std::string_view field) {
  std::string upper(trimmed(field));
  for (char& letter : upper) letter = static_cast<char>(std::toupper(static_cast<uint8_t>(letter)));
  return upper;
}

std::optional<int> number_in(std::string_view digits) {
  unsigned number = 0;
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  if (error != std::errc() || stop != end || number > kLargestNumber) return std::nullopt;
  return static_cast<int>(number);
}

// Returns false unless the word is an action, or one that Sortie derives.
bool add_word(std::string_view word, int column, CsvRow& row) {
  const size_t begin = word.find_first_not_of(kDigits);
  if (begin == std::string_view::npos) return false;
  const size_t end = word.find_last_not_of(kDigits) + 1;
  const std::string_view letters = word.substr(begin, end - begin);
  const std::optional<int> chunk = number_in(word.substr(0, begin));
  const std::optional<int> micro_batch = number_in(word.substr(end));
  if (!chunk) return false;
  if (std::ranges::count(kShardings, letters) > 0) return true;
  if (!micro_batch) return false;
  for (const Action::Kind kind : kKinds) {
    if (letters.size() != 1 || letters[0] != letter_of(kind)) continue;
    row.cells.push_back({{*chunk, kind, *micro_batch}, column});
    return true;
  }
  return std::ranges::count(kTransfers, letters) > 0;
}

// Overlapped actions run one after the other.
bool add_cell(std::string_view cell, int column, CsvRow& row) {
  if (!cell.starts_with('(') || !cell.ends_with(kOverlapEnd)) return add_word(cell, column, row);
  cell = cell.substr(1, cell.size() - kOverlapEnd.size() - 1);
  for (size_t begin = 0; begin <= cell.size();) {
    const size_t end = std::min(cell.find(',', begin), cell.size());
    if (!add_word(tidy(cell.substr(begin, end - begin)), column, row)) return false;
    begin = end + 1;
  }
  return true;
}

// A spreadsheet may have cut an overlapped cell in two, or taken a whole line for one cell.
CsvRow row_of(std::span<const std::string_view> fields, int number, const std::string& path) {
  CsvRow row{.number = number};
  const std::string line = fmt::format("{}", fmt::join(fields, ","));
  for (size_t begin = 0, column = 1; begin <= line.size(); ++column) {
    size_t end = line.find_first_of(",(", begin);
    if (end != std::string::npos && line[end] == '(') end = line.find(',', line.find(')', end));
    const std::string_view field = std::string_view(line).substr(begin, end - begin);
    begin += field.size() + 1;
    const std::string cell = tidy(field);
    if (cell.empty()) {
      row.empty_columns.push_back(static_cast<int>(column));
    } else if (!add_cell(cell, static_cast<int>(column), row)) {
      refuse_cell(path, number, static_cast<int>(column),
                  fmt::format("{} is not an action. Write the stage, one of F, B, I and W, and "
                              "the micro-batch, as in 2F0 or (0F3;3B1)OVERLAP_F_B.{}",
                              quote(shortened(field)), explain_lookalike(field, 1)));
    }
  }
  return row;
}

bool is_remark(std::string_view line) {
  if (line.starts_with('"')) line.remove_prefix(1);
  return line.starts_with('#') || tidy(line.substr(0, 4)) == "SEP=";  // Excel's hint
}

}  // namespace

std::vector<CsvRow> read_csv_rows(std::string_view text, const std::string& path) {
  // No action has a separator outside its brackets, so it need not be known which one was chosen.
  std::string plain(text);
  std::ranges::replace_if(
      plain, [](char letter) { return letter == ';' || letter == '\t'; }, ',');
  const auto check_size = [&](size_t count, size_t most, std::string_view what) {
    if (count <= most) return;
    throw InputError(fmt::format("{}: this schedule is too large: it has more than {} {}.",
                                 printable(path), most, what));
  };
  check_size(std::ranges::count(plain, ',') + std::ranges::count(plain, '\n'), kMostCells, "cells");

  std::vector<CsvRow> rows;
  std::stringbuf lines(std::move(plain));
  size_t actions = 0;
  for (CsvReader reader(','); reader.next_line(lines);) {
    if (is_remark(reader.line())) continue;
    const auto number = static_cast<int>(reader.lines());
    try {
      reader.parse_row(lines);
    } catch (const InputError& error) {
      refuse_cell(path, number, static_cast<int>(reader.cells().size()) + 1, error.what());
    }
    CsvRow row = row_of(reader.cells(), number, path);
    actions += std::max<size_t>(row.cells.size(), 1);
    check_size(actions, kMostActions, "actions");
    const auto is_blank = [](std::string_view field) {
      return field.find_first_not_of(", ") == std::string_view::npos;
    };
    if (!std::ranges::all_of(reader.cells(), is_blank)) rows.push_back(std::move(row));
  }
  return rows;
}

void refuse_cell(const std::string& path, int row, int column, const std::string& cause) {
  throw InputError(fmt::format("{}: row {}, column {}: {}", printable(path), row, column, cause));
}

}  // namespace sortie
