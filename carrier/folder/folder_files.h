// Small steps on the files of an output folder. They throw RunError that names the file.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace sortie {

inline constexpr std::string_view kSetAside = ".replaced-";

// Also true of a link to nothing.
bool is_there(const std::filesystem::path& path);

// Sorted. Empty if there is no such folder.
std::vector<std::string> names_in_folder(const std::filesystem::path& folder);

// The first of PATH.replaced-1, PATH.replaced-2, ... that is free.
std::string free_path(const std::string& path, std::string_view suffix = kSetAside);

void make_folder(const std::string& path);
void rename_path(const std::string& from, const std::string& to);
// Throws "PATH: cannot ACTION it: ..." if there is an error.
void check_step(const std::error_code& error, std::string_view action, const std::string& path);

}  // namespace sortie
