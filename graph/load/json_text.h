// JSON that is small by nature, such as a config, and is therefore parsed whole.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace sortie {

struct JsonRules {
  int64_t most_values = INT64_MAX;  // a parsed value takes many times the memory of its text
  bool comments = false;
};

// Both throw InputError that names `path`, and the line of a syntax error.
void check_json(std::string_view text, const std::string& path, JsonRules rules);
nlohmann::json parse_json(const std::string& text, const std::string& path, JsonRules rules);

}  // namespace sortie
