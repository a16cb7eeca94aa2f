#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace sortie {

// The folders whose limits hold for this process: those of its control groups, of both versions,
// and of all above them. A container sees only the end of its group's path, so any may be missing.
// `root` is where /proc and /sys are.
std::vector<std::filesystem::path> control_groups(const std::string& controller,
                                                  const std::filesystem::path& root);

}  // namespace sortie
