// Small steps on folders and the files in them. They throw RunError that names the file.
#pragma once

#include <string>
#include <string_view>

#include <system_error>
#include <vector>
#include "base/paths.h"
#include "runtime/io/file.h"

namespace sortie {

inline constexpr std::string_view kLockFile = ".sortie-lock";
inline constexpr std::string_view kSetAside = ".replaced-";

// Sorted. Empty if there is no such folder.
std::vector<std::string> names_in_folder(const std::filesystem::path& folder);

// The first of PATH.replaced-1, PATH.replaced-2, ... that is free.
std::string free_path(const std::string& path, std::string_view suffix = kSetAside);

void make_folder(const std::string& path);
void rename_path(const std::string& from, const std::string& to);
// The file appears whole or not at all.
void write_whole_file(const std::string& path, std::string_view text);
// Waits until a file's contents, or a folder's names, are on the disk.
void sync_path(const std::string& path);
// Throws "PATH: cannot ACTION it: ..." if there is an error.
void check_step(const std::error_code& error, std::string_view action, const std::string& path);
// The same for a call that returns a descriptor, and sets errno.
File opened(int descriptor, std::string_view action, const std::string& path);

// A folder that stays the same one when it is moved, or when another takes its name.
class PinnedFolder {
 public:
  // Makes the folder if need be. Throws RunError.
  explicit PinnedFolder(const std::string& name);
  PinnedFolder(const PinnedFolder&) = delete;
  PinnedFolder& operator=(const PinnedFolder&) = delete;
  ~PinnedFolder();

  // Leads to the folder for as long as this lasts, and only in this process.
  const std::string& path() const { return path_; }
  // For people and other processes: as it was given, or else where the folder has been moved.
  std::string name() const;
  // Throws RunError if the folder has been removed.
  void check_exists() const;

  // False if another holds the lock. It lasts until this ends, or the process does.
  bool try_lock();

 private:
  File folder_;
  std::string path_;
  File lock_;
};

// A path for people: one through a PinnedFolder becomes the place that it leads to now.
std::string shown_path(std::string_view path);

}  // namespace sortie
