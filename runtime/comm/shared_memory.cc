#include "runtime/comm/shared_memory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>

#include "base/text.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

std::string link_target(const char* path) {
  std::string target(256, '\0');
  const ssize_t size = readlink(path, target.data(), target.size());
  target.resize(size > 0 ? size : 0);
  return target;
}

std::string last_error() {
  return std::generic_category().message(errno);
}

RunError cannot_create(size_t bytes, std::string_view cause) {
  return RunError(fmt::format(
      "cannot create {} of shared memory: {}. Free some memory, or try --transport tcp.",
      format_bytes(static_cast<int64_t>(bytes)), cause));
}

RunError cannot_map(const std::string& address, std::string_view cause) {
  return RunError(
      fmt::format("cannot map another rank's shared memory at {}: {}. If that rank still runs, try "
                  "--transport tcp.",
                  quote(address), cause));
}

// The kernel would answer these two with a signal instead of an error.
void check_limits(size_t bytes) {
  if (bytes / sysconf(_SC_PAGESIZE) > static_cast<size_t>(sysconf(_SC_PHYS_PAGES))) {
    throw cannot_create(bytes, "this host has less");
  }
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw cannot_create(bytes, "the file size limit (ulimit -f) is lower");
  }
}

// Takes the pages now, since a page that is missing at its first touch raises SIGBUS.
bool reserve(int file, size_t bytes) {
  if (ftruncate(file, static_cast<off_t>(bytes)) != 0) return false;
  while (bytes > 0 && fallocate(file, 0, 0, static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) return errno == EOPNOTSUPP;
  }
  return true;
}

}  // namespace

// Both delegate, so that the destructor cleans up after a throw.
SharedMemory::SharedMemory(size_t bytes) : SharedMemory() {
  check_limits(bytes);
  file_ = memfd_create("sortie", MFD_CLOEXEC);
  struct stat status {};
  if (file_ < 0 || fchmod(file_, S_IRUSR | S_IWUSR) != 0 || !reserve(file_, bytes) ||
      fstat(file_, &status) != 0) {
    throw cannot_create(bytes, last_error());
  }
  // Descriptors and process ids are reused, so the address also names the inode.
  address_ = fmt::format("/proc/{}/fd/{} {}", link_target("/proc/self"), file_, status.st_ino);
  map(bytes);
}

SharedMemory::SharedMemory(const std::string& address) : SharedMemory() {
  std::istringstream fields(address);
  std::string path;
  ino_t inode = 0;
  if (!(fields >> path >> inode) || !path.starts_with("/proc/")) {
    throw cannot_map(address, "that is not an address");
  }
  struct stat status {};
  const auto is_meant = [&] {
    return status.st_ino == inode && S_ISREG(status.st_mode) && status.st_nlink == 0;
  };
  if (stat(path.c_str(), &status) != 0) throw cannot_map(address, last_error());
  if (is_meant()) {
    file_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file_ < 0 || fstat(file_, &status) != 0) throw cannot_map(address, last_error());
  }
  if (!is_meant()) throw cannot_map(address, "its creator no longer holds it");
  address_ = address;
  map(status.st_size);
  close(std::exchange(file_, -1));
}

SharedMemory::SharedMemory(SharedMemory&& other) noexcept {
  *this = std::move(other);
}

SharedMemory& SharedMemory::operator=(SharedMemory&& other) noexcept {
  std::swap(file_, other.file_);
  std::swap(address_, other.address_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
  if (file_ >= 0) close(file_);
}

void SharedMemory::map(size_t bytes) {
  if (bytes == 0) return;
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file_, 0);
  if (start == MAP_FAILED) {
    throw RunError(fmt::format("cannot map {} of shared memory: {}. Try --transport tcp.",
                               format_bytes(static_cast<int64_t>(bytes)), last_error()));
  }
  bytes_ = {static_cast<std::byte*>(start), bytes};
}

// Opening another process's descriptor takes the same user and group, in the same namespaces.
std::string SharedMemory::machine_identity() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) {
    boot = fmt::format("{:x}", gethostid());
  }
  return boot;
}

std::string SharedMemory::host_identity() {
  return fmt::format("{} {} {} {}:{}", machine_identity(), link_target("/proc/self/ns/pid"),
                     link_target("/proc/self/ns/user"), geteuid(), getegid());
}

}  // namespace sortie
