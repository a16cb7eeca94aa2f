#pragma once

#include <string>
#include <string_view>

#include "runtime/io/file.h"

namespace sortie {

inline constexpr std::string_view kLockFile = ".sortie-lock";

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
