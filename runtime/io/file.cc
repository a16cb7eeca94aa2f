#include "runtime/io/file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <vector>

#include "base/text.h"
#include "runtime/io/folder.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kHeadBytes = 32;
constexpr size_t kMostNeighbours = 1000;
constexpr std::string_view kStagedSuffix = ".partial";

// Without O_NONBLOCK, opening a pipe would wait for its writer.
constexpr int kReadFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK;

std::string failure(const std::string& path, std::string_view action, int error) {
  const bool full = error == ENOSPC || error == EDQUOT;
  return about_file(
      path, fmt::format("cannot {} it: {}.{}", action, std::generic_category().message(error),
                        full ? " Free some space, or write to another disk." : ""));
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

std::string explain_missing(const fs::path& path) {
  std::error_code error;
  if (fs::is_symlink(path, error)) {
    return fmt::format("this is a link to {}, which does not exist.",
                       printable(fs::read_symlink(path, error).native()));
  }
  std::vector<std::string> neighbours;
  for (fs::directory_iterator entry(folder_of(path), error), end;
       entry != end && neighbours.size() < kMostNeighbours; entry.increment(error)) {
    neighbours.push_back(entry->path().filename());
  }
  std::ranges::sort(neighbours);
  const std::string hint = suggest(path.filename().native(), neighbours);
  return "no such file." + (hint.ends_with('?') ? hint : "");
}

FileStamp stamp_in(const struct stat& status) {
  // Wraps around for absurd dates, which does no harm to a comparison.
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000U + time.tv_nsec);
  };
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim), status.st_ino};
}

std::string temporary_name(const std::string& path, int attempt) {
  return fmt::format("{}.{}-{}{}", path, getpid(), attempt, kStagedSuffix);
}

std::string link_to(int descriptor) {
  return fmt::format("/proc/self/fd/{}", descriptor);
}

// Creates a file on the disk of `path`. It has no name, so that no kill can leave it behind. Where
// the file system cannot do that, it gets an unused name beside `path`, which goes in `temporary`.
File create_beside(const std::string& path, std::string& temporary) {
  File nameless(open(folder_of(path).c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, 0666), path);
  if (nameless.is_open() && access(link_to(nameless.descriptor()).c_str(), F_OK) == 0)
    return nameless;
  for (int attempt = 0;; ++attempt) {
    temporary = temporary_name(path, attempt);
    const int descriptor = open(temporary.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor >= 0) return {descriptor, path};
    if (errno != EEXIST) throw RunError(failure(path, "create", errno));
  }
}

// A link cannot replace a file, so the name is a temporary one if the file's own is taken.
std::string give_name(const File& file) {
  const std::string link = link_to(file.descriptor());
  for (int attempt = 0;; ++attempt) {
    std::string name = attempt == 0 ? file.path() : temporary_name(file.path(), attempt);
    if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) return name;
    if (errno != EEXIST) throw RunError(failure(file.path(), "create", errno));
  }
}

}  // namespace

std::string about_file(std::string_view path, std::string_view cause) {
  return fmt::format("{}: {}", printable(shown_path(path)), cause);
}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw RunError(failure(path_, "read", errno));
    if (count == 0) {
      throw RunError(about_file(path_, fmt::format("the file shrank while it was in use, and no "
                                                   "longer has byte {}.",
                                                   offset)));
    }
    offset += count;
    out = out.subspan(count);
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw RunError(failure(path_, "write", count < 0 ? errno : ENOSPC));
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::optional<FileStamp> stamp_of(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? std::optional(stamp_in(status)) : std::nullopt;
}

std::optional<FileStamp> File::stamp() const {
  struct stat status {};
  return fstat(descriptor_, &status) == 0 ? std::optional(stamp_in(status)) : std::nullopt;
}

void File::sync() const {
  // EINVAL: this file system has no way to sync.
  if (fsync(descriptor_) != 0 && errno != EINVAL) throw RunError(failure(path_, "write", errno));
}

void File::close() {
  if (is_open()) ::close(std::exchange(descriptor_, -1));
}

void refuse(const InputFile& file, std::string_view cause) {
  throw InputError(about_file(file.path(), cause));
}

InputFile::InputFile(const std::string& path) {
  const auto refuse = [&](std::string_view cause) { return InputError(about_file(path, cause)); };
  if (path.empty()) throw InputError("a file's path is empty.");
  const int descriptor = open(path.c_str(), kReadFlags);
  if (descriptor < 0 && errno == ENOENT) throw refuse(explain_missing(path));
  if (descriptor < 0) throw InputError(failure(path, "open", errno));
  file_ = File(descriptor, path);

  struct stat status {};
  if (fstat(descriptor, &status) != 0) throw InputError(failure(path, "open", errno));
  if (S_ISDIR(status.st_mode)) throw refuse("this is a folder. Name a file in it.");
  if (!S_ISREG(status.st_mode)) {
    throw refuse("this is a pipe or a device, which cannot be read twice. Save it to a file.");
  }
  if (status.st_size == 0) throw refuse("the file is empty.");
  stamp_ = stamp_in(status);

  head_.resize(std::min(size(), kHeadBytes));
  file_.read(0, std::as_writable_bytes(std::span(head_)));
  if (head_.starts_with("version https://git-lfs.")) {
    throw refuse("this is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.");
  }
}

void InputFile::read(int64_t offset, std::span<std::byte> out) const {
  if (file_.is_open()) return file_.read(offset, out);
  const int descriptor = open(path().c_str(), kReadFlags);
  if (descriptor < 0) throw RunError(failure(path(), "reopen", errno));
  const File file(descriptor, path());
  if (!file.stamp().value_or(FileStamp()).seems_unwritten_since(stamp_)) {
    throw RunError(about_file(path(), "the file changed while it was in use."));
  }
  file.read(offset, out);
}

std::string InputFile::read_all() const {
  std::string text(size(), ' ');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string_view foreign_format(std::string_view head) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 16> kSignatures{{
      {"PK\x03\x04", "a zip archive, such as a pickled PyTorch file or an .npz"},
      {"\x93NUMPY", "a NumPy array"},
      {"\x89HDF", "an HDF5 file"},
      {"GGUF", "a GGUF file"},
      {"PAR1", "a Parquet file"},
      {"ARROW1", "an Arrow file"},
      {"\x1f\x8b\x08", "compressed with gzip"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd"},
      {"\xfd\x37zXZ", "compressed with xz"},
      {"BZh91AY", "compressed with bzip2"},
      {"\x04\x22\x4d\x18", "compressed with lz4"},
      {"7z\xbc\xaf", "a 7z archive"},
      {"\x80\x04\x95", "a Python pickle"},
      {"\x80\x05\x95", "a Python pickle"},
      {"<!DOCTYPE", "a web page"},
      {"<!doctype", "a web page"},
  }};
  for (const auto& [signature, format] : kSignatures) {
    if (head.starts_with(signature)) return format;
  }
  return {};
}

StagedFile::StagedFile(const std::string& path) {
  file_ = create_beside(path, temporary_);
}

StagedFile::~StagedFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void StagedFile::publish() {
  file_.sync();
  if (temporary_.empty()) temporary_ = give_name(file_);
  if (temporary_ != file_.path() && rename(temporary_.c_str(), file_.path().c_str()) != 0) {
    throw RunError(failure(file_.path(), "replace", errno));
  }
  temporary_.clear();
  // The new name survives a power cut only once its folder is on disk too.
  const File folder(open(folder_of(file_.path()).c_str(), kReadFlags), file_.path());
  if (folder.is_open()) folder.sync();
}

std::string_view StagedFile::target_of(std::string_view name) {
  if (!name.ends_with(kStagedSuffix)) return {};
  name.remove_suffix(kStagedSuffix.size());
  const size_t dot = name.find_last_not_of("0123456789-");
  if (dot == std::string_view::npos || name[dot] != '.') return {};
  return name.substr(0, dot);
}

File scratch_file_for(const std::string& path) {
  std::string temporary;
  File file = create_beside(path, temporary);
  if (!temporary.empty()) unlink(temporary.c_str());
  return file;
}

}  // namespace sortie
