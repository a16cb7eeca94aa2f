// Changed bytes rarely get past a parser. Changed words and lines do, and reach the checks behind.
#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace {

// clang-format off
constexpr std::array kNumbers{
    "0", "1", "2", "3", "4", "5", "6", "8", "-1", "-2", "0.5", "257", "65537", "2147483647",
    "-2147483648", "4294967296", "1000000000000", "4611686018427387904", "9223372036854775807",
    "-9223372036854775808", "1e-320", "1e38", "1e308", "-1e308"};
// clang-format on

enum class Kind { kNumber, kString, kName, kLine };
constexpr int kKinds = 4;

bool is_digit(char letter) {
  return std::isdigit(static_cast<unsigned char>(letter)) != 0;
}

bool is_in_word(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_' || letter == '.' ||
         letter == '-';
}

std::vector<std::string_view> parts_of(std::string_view text, Kind wanted) {
  std::vector<std::string_view> parts;
  for (size_t size = 0; !text.empty(); text.remove_prefix(size)) {
    Kind kind = Kind::kLine;
    size = 1;
    if (wanted == Kind::kLine) {
      size += std::min(text.find('\n'), text.size() - 1);
    } else if (text[0] == '"' && wanted != Kind::kNumber) {  // protobuf's JSON quotes numbers
      kind = Kind::kString;
      size += std::min(text.find('"', 1), text.size() - 1);
    } else if (is_in_word(text[0])) {
      kind = is_digit(text[0]) || text[0] == '-' ? Kind::kNumber : Kind::kName;
      size = std::ranges::find_if_not(text, is_in_word) - text.begin();
    }
    if (kind == wanted) parts.push_back(text.substr(0, size));
  }
  return parts;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's interface
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::mt19937 random(seed);
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const auto kind = static_cast<Kind>(random() % 3 == 0 ? 0 : random() % kKinds);
  const std::vector<std::string_view> parts = parts_of(text, kind);
  if (parts.empty() || random() % 4 == 0) return LLVMFuzzerMutate(data, size, most);

  const std::string_view old = parts[random() % parts.size()];
  std::string part(kind == Kind::kNumber ? kNumbers[random() % kNumbers.size()]
                                         : parts[random() % parts.size()]);
  if (kind == Kind::kLine) part = random() % 2 == 0 ? "" : part.append(old);
  const std::string changed = std::string(text).replace(old.data() - text.data(), old.size(), part);
  return changed.copy(reinterpret_cast<char*>(data), most);
}
// NOLINTEND(readability-identifier-naming)
