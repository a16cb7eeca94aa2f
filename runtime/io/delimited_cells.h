// The pieces of one line of delimited text. Nothing here allocates once its vector has grown.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

namespace sortie {

// A tab, else a semicolon, else a comma, of those outside quotes: a comma may be a decimal mark.
std::optional<char> separator_in(std::string_view line);

// The cells without their quotes and spaces, and without the empty ones at the end. If `separator`
// is a space, any run of them is one.
void split_cells(std::string_view line, char separator, std::vector<std::string_view>& cells);

// The words of a cell: `4 8 15`, or a list as Python prints it, `[4, 8, 15]`.
class Words {
 public:
  explicit Words(std::string_view cell);

  bool is_list() const { return is_list_; }
  std::string_view next();  // empty after the last

 private:
  std::string_view rest_;
  bool is_list_;
};

// A finite number. With `decimal_comma`, "0,5" is one too.
std::optional<double> number_in(std::string_view word, bool decimal_comma);

// Whether its mark may as well part thousands, as in "12.000".
bool may_have_thousands(std::string_view word);

}  // namespace sortie
