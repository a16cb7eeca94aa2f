#include "carrier/folder/folder_files.h"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/io/file.h"
#include "sortie/errors.h"

namespace sortie {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

// A folder that cannot be read must not pass for an empty one.
std::vector<std::string> names_in_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (is_there(folder) && error != std::errc::not_a_directory) check_step(error, "read", folder);
  std::ranges::sort(names);
  return names;
}

std::string free_path(const std::string& path, std::string_view suffix) {
  for (int number = 1;; ++number) {
    std::string numbered = fmt::format("{}{}{}", path, suffix, number);
    if (!is_there(numbered)) return numbered;
  }
}

void make_folder(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  check_step(error, "create", path);
}

void rename_path(const std::string& from, const std::string& to) {
  std::error_code error;
  fs::rename(from, to, error);
  check_step(error, "rename", from);
}

void check_step(const std::error_code& error, std::string_view action, const std::string& path) {
  if (!error) return;
  throw RunError(about_file(path, fmt::format("cannot {} it: {}.", action, error.message())));
}

}  // namespace sortie
