#include "carrier/folder/room.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <vector>

#include "base/text.h"
#include "runtime/io/file.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

// For a checkpoint, a file of the model, the timings and the trace at once, each with its folder.
constexpr int kSpareDescriptors = 8;
constexpr int64_t kHuge = int64_t{1} << 60;

}  // namespace

int64_t free_bytes_at(const std::string& path) {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(path, error);
  if (error || space.capacity == 0 || space.available > kHuge) return kHuge;
  return static_cast<int64_t>(space.available);
}

bool is_on_same_disk(const std::string& one, const std::string& other) {
  struct stat first {};
  struct stat second {};
  return stat(one.c_str(), &first) == 0 && stat(other.c_str(), &second) == 0 &&
         first.st_dev == second.st_dev;
}

void check_room(const std::string& path, int64_t bytes, const std::string& what,
                const std::string& advice) {
  const int64_t free = free_bytes_at(path);
  if (bytes <= free) return;
  throw InputError(about_file(
      path, fmt::format("not enough space for {}: that takes {}, and the disk has {} free. Free "
                        "some space, choose another --out, or {}.",
                        what, format_bytes(bytes), format_bytes(free), advice)));
}

void check_room_for_model(const std::string& path, int64_t bytes) {
  check_room(path, bytes, "the model", "use a narrower --save-dtype");
}

void check_open_files() {
  std::vector<File> spare;
  while (spare.size() < kSpareDescriptors) {
    const int descriptor = open("/", O_PATH | O_CLOEXEC);
    if (descriptor < 0) break;
    spare.emplace_back(descriptor, "/");
  }
  if (spare.size() == kSpareDescriptors || errno != EMFILE) return;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  throw InputError(fmt::format(
      "a rank may have {} open files, which leaves too few to save the results. Raise that limit "
      "to {} or more, with `ulimit -n`.",
      limit.rlim_cur, limit.rlim_cur + kSpareDescriptors - spare.size()));
}

}  // namespace sortie
