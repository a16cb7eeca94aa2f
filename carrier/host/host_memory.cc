#include "carrier/host/host_memory.h"

#include <unistd.h>

#include <fstream>

#include "carrier/host/control_groups.h"

namespace sortie {

HostMemory host_memory(const std::string& root) {
  HostMemory memory{.bytes = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)};
  for (const std::filesystem::path& group : control_groups("memory", root)) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      int64_t limit = 0;  // a group without one says "max"
      if (std::ifstream(group / file) >> limit && limit < memory.bytes) memory = {limit, true};
    }
  }
  return memory;
}

}  // namespace sortie
