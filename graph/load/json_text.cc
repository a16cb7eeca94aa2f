#include "graph/load/json_text.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "base/text_decoding.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

using Json = nlohmann::json;

constexpr int kDeepestJson =
    32;  // the library parses any depth, but copies and prints by recursion
constexpr size_t kLongestKey = 1024;

// Checks the syntax and the limits without keeping any value.
class Survey final : public Json::json_sax_t {
 public:
  Survey(std::string_view text, const std::string& path, int64_t most_values)
      : text_(text), path_(path), most_values_(most_values) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(int64_t /*value*/) override { return count(); }
  bool number_unsigned(uint64_t /*value*/) override { return count(); }
  bool number_float(double /*value*/, const std::string& /*written*/) override { return count(); }
  bool string(std::string& /*value*/) override { return count(); }
  bool binary(Json::binary_t& /*value*/) override { return count(); }
  bool start_object(size_t /*size*/) override { return descend(); }
  bool start_array(size_t /*size*/) override { return descend(); }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return depth_-- > 0; }

  bool key(std::string& name) override {
    if (name.size() > kLongestKey) refuse(fmt::format("has a key of over {} bytes", kLongestKey));
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    const int line = LineCounter(text_).line_at(std::max<size_t>(position, 1) - 1);
    throw InputError(fmt::format("{}:{}: {}", printable(path_), line,
                                 explain_json_error(error.what(), text_, line)));
  }

 private:
  bool count() {
    if (++values_ <= most_values_) return true;
    refuse(fmt::format("is too large: it has more than {} values", most_values_));
  }

  bool descend() {
    if (++depth_ > kDeepestJson)
      refuse(fmt::format("nests more than {} levels deep", kDeepestJson));
    return count();
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw InputError(
        fmt::format("{}: its JSON {}. Is it the right file?", printable(path_), cause));
  }

  std::string_view text_;
  const std::string& path_;
  int64_t most_values_;
  int64_t values_ = 0;
  int depth_ = 0;
};

}  // namespace

void check_json(std::string_view text, const std::string& path, JsonRules rules) {
  Survey survey(text, path, rules.most_values);
  Json::sax_parse(text, &survey, Json::input_format_t::json, /*strict=*/true, rules.comments);
}

Json parse_json(const std::string& text, const std::string& path, JsonRules rules) {
  check_json(text, path, rules);
  return Json::parse(text, nullptr, /*allow_exceptions=*/true, rules.comments);
}

}  // namespace sortie
