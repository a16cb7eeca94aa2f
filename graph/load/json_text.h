// JSON that is small by nature, such as a config, and is therefore parsed whole.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

namespace sortie {

struct JsonRules {
  int64_t most_values = 0;  // a parsed value takes many times the memory of its text
  bool comments = false;
};

// Throws InputError that names `path`, and the line of a syntax error.
nlohmann::json parse_json(const std::string& text, const std::string& path, JsonRules rules);

}  // namespace sortie
