#pragma once

#include <filesystem>

namespace sortie {

// Also true of a link to nothing.
inline bool is_there(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error));
}

}  // namespace sortie
