// Flags as data: the form in which a command line, Python's keywords and a launcher all ask.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/number.h"

namespace sortie {

struct Flag {
  const char* name = "";
  const char* value_name = "";  // empty for a switch, which also takes =true and =false
  const char* help = "";
  std::string_view field = {};  // of the job, as SourceMap names it, if it overrides one
  bool required = false;

  bool is_switch() const { return *value_name == '\0'; }
};

using Flags = std::vector<Flag>;

// By flag name, as typed, so that a launcher can hand them on unchanged.
using FlagValues = std::map<std::string, std::string>;

Flags operator+(Flags first, const Flags& second);

// Each removes its flag from `flags`, and throws InputError for a bad value.
std::optional<std::string> take_text(FlagValues& flags, const std::string& name);
std::string take_path(FlagValues& flags, const std::string& name, std::string_view kind);
bool take_switch(FlagValues& flags, const std::string& name);

template <typename Number>
std::optional<Number> take_number(FlagValues& flags, const std::string& name) {
  const std::optional<std::string> text = take_text(flags, name);
  return text ? std::optional(parse_number<Number>(name, *text)) : std::nullopt;
}

bool parse_switch(std::string_view flag, const std::string& text);
std::vector<std::string> split_at(char separator, std::string_view text);

template <typename Table>
std::vector<std::string> names_in(const Table& table) {
  std::vector<std::string> names;
  names.reserve(std::size(table));
  for (const auto& entry : table) names.emplace_back(entry.name);
  return names;
}

// The entry of `formats` that --format names, or the first. Throws InputError.
template <typename Table>
const auto& take_format(FlagValues& flags, const Table& formats) {
  const std::string name = take_text(flags, "--format").value_or(formats[0].name);
  for (const auto& format : formats) {
    if (name == format.name) return format;
  }
  throw InputError(fmt::format("--format: there is no format {}.{}", quote(name),
                               suggest(name, names_in(formats))));
}

// Throws InputError. `owners` are the other commands that have the flag.
[[noreturn]] void refuse_flag(std::string_view command, std::string_view flag,
                              const std::vector<std::string>& known,
                              const std::vector<std::string>& owners);

}  // namespace sortie
