#include "runtime/io/pinned_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDescriptors = "/proc/self/fd/";

[[noreturn]] void cannot(std::string_view action, const std::string& path, int error) {
  throw RunError(about_file(
      path, fmt::format("cannot {} it: {}.", action, std::generic_category().message(error))));
}

bool is_at_its_path(const File& file) {
  struct stat opened {};
  struct stat named {};
  return fstat(file.descriptor(), &opened) == 0 && stat(file.path().c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

PinnedFolder::PinnedFolder(const std::string& name) {
  std::error_code error;
  fs::create_directories(name, error);
  if (error) cannot("create", name, error.value());
  const int descriptor = open(name.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) cannot("open", name, errno);
  folder_ = File(descriptor, name);
  path_ = fmt::format("{}{}", kDescriptors, descriptor);
}

PinnedFolder::~PinnedFolder() {
  if (lock_.is_open() && is_at_its_path(lock_)) unlink(lock_.path().c_str());
}

std::string PinnedFolder::name() const {
  return is_at_its_path(folder_) ? folder_.path() : shown_path(path_);
}

void PinnedFolder::check_exists() const {
  struct stat status {};
  if (fstat(folder_.descriptor(), &status) != 0 || status.st_nlink > 0) return;
  // Some file systems count no links at all.
  if (is_at_its_path(folder_)) return;
  throw RunError(
      about_file(folder_.path(), "this folder has been removed, so nothing can be saved."));
}

// On a regular file that is open for writing: NFS passes no other lock on to its server.
bool PinnedFolder::try_lock() {
  const std::string path = fs::path(path_) / kLockFile;
  while (!lock_.is_open()) {
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0) cannot("create", path, errno);
    File file(descriptor, path);
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
    // The last holder may have removed this file between the two calls.
    if (is_at_its_path(file)) lock_ = std::move(file);
  }
  return true;
}

std::string shown_path(std::string_view path) {
  if (!path.starts_with(kDescriptors)) return std::string(path);
  const std::string_view link = path.substr(0, path.find('/', kDescriptors.size()));
  std::error_code error;
  if (!fs::is_directory(link, error)) return std::string(path);
  return fmt::format("{}{}", fs::read_symlink(link, error).native(), path.substr(link.size()));
}

}  // namespace sortie
