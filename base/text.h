// Pieces of messages for people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sortie {

// In double quotes, with control characters escaped, so that a user's name cannot forge a line.
std::string quote(std::string_view text);

// The same without the quotes, for paths.
std::string printable(std::string_view text);

// A sentence to append to an error: ` Did you mean "gelu"?`, or the choices when none is near.
// Empty when there are no choices.
std::string suggest(std::string_view found, const std::vector<std::string>& choices);

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");

std::string counted(int64_t count, std::string_view noun);  // "1 task", "2 tasks"
std::string format_bytes(int64_t bytes);                    // "1.5 MiB"

}  // namespace sortie
