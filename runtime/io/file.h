// Files read and written by offset. Nothing is mapped, so a file that shrinks is an error rather
// than SIGBUS, and a large one costs no resident memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace sortie {

// "PATH: CAUSE", the form of every message about a file.
std::string about_file(std::string_view path, std::string_view cause);

// What the file system tells of a file without reading it. No write leaves it the same.
struct FileStamp {
  int64_t bytes = 0;
  int64_t modified_ns = 0;
  int64_t status_changed_ns = 0;  // no program can set it, but chmod and mv move it too
  uint64_t inode = 0;

  bool seems_unwritten_since(const FileStamp& then) const {
    return bytes == then.bytes && modified_ns == then.modified_ns;
  }
  bool operator==(const FileStamp&) const = default;
};

// Absent if there is no such file.
std::optional<FileStamp> stamp_of(const std::string& path);

// An open descriptor, and the path that its errors name. Its methods throw RunError.
class File {
 public:
  File() = default;
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File() { close(); }

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  const std::string& path() const { return path_; }

  void read(int64_t offset, std::span<std::byte> out) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  std::optional<FileStamp> stamp() const;
  void sync() const;
  void close();

 private:
  int descriptor_ = -1;
  std::string path_;
};

// A user's file. Any number of threads may read it.
class InputFile {
 public:
  // Throws InputError unless this is a readable, regular file, neither empty nor a Git LFS pointer.
  explicit InputFile(const std::string& path);

  const std::string& path() const { return file_.path(); }
  int64_t size() const { return stamp_.bytes; }
  std::string_view head() const { return head_; }  // the first few bytes

  // These throw RunError.
  void read(int64_t offset, std::span<std::byte> out) const;
  std::string read_all() const;

  // Gives up the descriptor. Each read then opens the file, and checks that it has not changed.
  void release() { file_.close(); }

 private:
  File file_;
  FileStamp stamp_;
  std::string head_;
};

// Throws InputError about the file.
[[noreturn]] void refuse(const InputFile& file, std::string_view cause);

// How many of a long list of InputFiles should keep their descriptors.
inline constexpr size_t kMostOpenFiles = 32;

// What a file is, if its first bytes show a format that Sortie does not read: "a NumPy array".
// Otherwise empty.
std::string_view foreign_format(std::string_view head);

// A file that appears whole or not at all. It has a temporary name until publish(), and without
// that call it leaves no trace. Throws RunError.
class StagedFile {
 public:
  explicit StagedFile(const std::string& path);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  const File& file() const { return file_; }

  // Flushes the file to disk, then replaces whatever is at its path.
  void publish();

  // The name that a staged file was meant to get; empty if `name` is not a staged file's.
  static std::string_view target_of(std::string_view name);

 private:
  File file_;
  std::string temporary_;
};

// Room on the disk of `path`, in a file without a name. Errors name `path`. Throws RunError.
File scratch_file_for(const std::string& path);

}  // namespace sortie
