#include "carrier/memory/host_memory.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace sortie {
namespace {

namespace fs = std::filesystem;

// A container sees only the end of its group's path, so any level may be missing. A level without a
// limit says "max".
void apply_limits(const fs::path& mount, fs::path group, const char* file, HostMemory& memory) {
  for (group = group.relative_path();; group = group.parent_path()) {
    int64_t limit = 0;
    if (std::ifstream(mount / group / file) >> limit && limit < memory.bytes)
      memory = {limit, true};
    if (group.empty()) return;
  }
}

}  // namespace

HostMemory host_memory(const std::string& root) {
  HostMemory memory{.bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)};
  const fs::path mount = fs::path(root) / "sys/fs/cgroup";
  std::ifstream lines(fs::path(root) / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    if (controllers.empty()) apply_limits(mount, group, "memory.max", memory);
    if (controllers == "memory")
      apply_limits(mount / "memory", group, "memory.limit_in_bytes", memory);
  }
  return memory;
}

}  // namespace sortie
