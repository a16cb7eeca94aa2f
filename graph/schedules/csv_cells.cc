#include "graph/schedules/csv_cells.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <optional>

#include "base/text.h"
#include "graph/loader/text_file.h"
#include "graph/schedules/playback.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Fields = std::vector<std::string>;

constexpr int kLargestNumber = (1 << 16) - 1;
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kOverlapEnd = ")OVERLAP_F_B";
constexpr std::array kKinds{Action::kForward, Action::kBackward, Action::kInput, Action::kWeight};
constexpr std::array kTransfers{"SEND_F", "RECV_F",      "SEND_B",
                                "RECV_B", "WAIT_SEND_F", "WAIT_SEND_B"};
constexpr std::array kShardings{"UNSHARD", "RESHARD", "REDUCE_GRAD", "WAIT_REDUCE_GRAD"};

// No action has a quote, or a separator outside its brackets. So commas, semicolons and tabs all
// end a cell, whichever the spreadsheet chose, and even if it quoted a whole line as one cell.
std::vector<Fields> split_table(std::string_view text, const std::string& path) {
  std::vector<Fields> rows{{""}};
  bool quoted = false;
  bool bracketed = false;
  std::pair<int, int> opening_quote;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    Fields& row = rows.back();
    if (letter == '#' && row.size() == 1 && row[0].empty()) {
      quoted = false;  // as a spreadsheet saves a comment that has a separator
      i = std::min(text.find('\n', i), text.size()) - 1;
    } else if (letter == '"') {
      quoted = !quoted;
      opening_quote = {rows.size(), row.size()};
    } else if (letter == '\n' && !quoted) {
      rows.push_back({""});
      bracketed = false;
    } else if (letter == ',' || letter == ';' || letter == '\t') {
      if (bracketed) {
        row.back() += ';';  // also where a spreadsheet has cut an overlapped cell in two
      } else {
        row.emplace_back();
      }
    } else {
      if (letter == '(' || letter == ')') bracketed = letter == '(';
      row.back() += letter;
    }
  }
  if (quoted) {
    refuse_cell(path, opening_quote.first, opening_quote.second, "this quote is never closed.");
  }
  return rows;
}

// In upper case, and without the spaces around it, of which some are invisible.
std::string tidy(std::string_view field) {
  constexpr std::array<std::string_view, 5> kSpaces{" ", "\n", "\u00a0", "\u200b", "\ufeff"};
  for (size_t before = 0; before != field.size();) {
    before = field.size();
    for (const std::string_view space : kSpaces) {
      if (field.starts_with(space)) field.remove_prefix(space.size());
      if (field.ends_with(space)) field.remove_suffix(space.size());
    }
  }
  std::string upper(field);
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
    const size_t end = std::min(cell.find(';', begin), cell.size());
    if (!add_word(tidy(cell.substr(begin, end - begin)), column, row)) return false;
    begin = end + 1;
  }
  return true;
}

}  // namespace

std::vector<CsvRow> read_csv_rows(std::string_view text, const std::string& path) {
  std::vector<CsvRow> rows;
  int number = 0;
  for (const Fields& fields : split_table(text, path)) {
    CsvRow row{.number = ++number};
    if (rows.empty() && tidy(fields[0]).starts_with("SEP=")) continue;  // Excel's hint
    for (int column = 1; column <= std::ssize(fields); ++column) {
      const std::string& field = fields[column - 1];
      const std::string cell = tidy(field);
      if (cell.empty()) {
        row.empty_columns.push_back(column);
      } else if (!add_cell(cell, column, row)) {
        refuse_cell(path, number, column,
                    fmt::format("{} is not an action. Write the stage, one of F, B, I and W, and "
                                "the micro-batch, as in 2F0 or (0F3;3B1)OVERLAP_F_B.{}",
                                quote(shortened(field)), explain_lookalike(field, 1)));
      }
    }
    if (row.empty_columns.size() < fields.size()) rows.push_back(std::move(row));
  }
  return rows;
}

void refuse_cell(const std::string& path, int row, int column, const std::string& cause) {
  throw InputError(fmt::format("{}: row {}, column {}: {}", printable(path), row, column, cause));
}

}  // namespace sortie
