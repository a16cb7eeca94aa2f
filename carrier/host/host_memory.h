#pragma once

#include <cstdint>
#include <string>

namespace sortie {

struct HostMemory {
  int64_t bytes = 0;
  bool by_cgroup = false;
};

// The host's memory, or the tightest limit of this process's control groups if that is less.
// `root` is where /proc and /sys are.
HostMemory host_memory(const std::string& root = "/");

}  // namespace sortie
