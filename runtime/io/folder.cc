#include "runtime/io/folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include <algorithm>
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDescriptors = "/proc/self/fd/";

bool is_at_its_path(const File& file) {
  struct stat held {};
  struct stat named {};
  return fstat(file.descriptor(), &held) == 0 && stat(file.path().c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

}  // namespace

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

void write_whole_file(const std::string& path, std::string_view text) {
  StagedFile file(path);
  file.file().write(0, std::as_bytes(std::span(text)));
  file.publish();
}

void sync_path(const std::string& path) {
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC), path);
  if (file.is_open()) file.sync();
}

void check_step(const std::error_code& error, std::string_view action, const std::string& path) {
  if (!error) return;
  throw RunError(about_file(path, fmt::format("cannot {} it: {}.", action, error.message())));
}

File opened(int descriptor, std::string_view action, const std::string& path) {
  if (descriptor < 0) check_step({errno, std::generic_category()}, action, path);
  return {descriptor, path};
}

PinnedFolder::PinnedFolder(const std::string& name) {
  make_folder(name);
  folder_ = opened(open(name.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), "open", name);
  path_ = fmt::format("{}{}", kDescriptors, folder_.descriptor());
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
    File file =
        opened(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666), "create", path);
    if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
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
