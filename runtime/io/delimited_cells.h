// The numbers in a cell of delimited text.
#pragma once

#include <optional>
#include <string_view>

namespace sortie {

// The words of a cell: `4 8 15`, or a list as Python prints it, `[4, 8, 15]`.
class Words {
 public:
  explicit Words(std::string_view cell);

  std::string_view next();  // empty after the last

 private:
  std::string_view rest_;
  bool is_list_;
};

// A finite number. With `decimal_comma`, "0,5" is one too.
std::optional<double> number_in(std::string_view word, bool decimal_comma);

bool starts_like_number(std::string_view cell);
bool holds_list(std::string_view cell);

// Whether a number's mark may as well part thousands, as in "12.000".
bool may_have_thousands(std::string_view word);

}  // namespace sortie
