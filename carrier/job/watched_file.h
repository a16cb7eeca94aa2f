#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/io/file.h"

namespace sortie {

// A file as it was when the job opened it.
class WatchedFile {
 public:
  // One that is kept open is followed when it is moved or replaced, as it is by its readers. What
  // is wrong with a file is for those to report.
  WatchedFile(const std::string& path, bool keep_open);

  const std::string& path() const { return path_; }
  const FileStamp& stamp() const { return stamp_; }

  // Any thread may call these three. The checksum is empty until it is known.
  std::string checksum() const;
  void set_checksum(const std::string& known);
  // Reads all of the file, unless that has been done. The result is empty if the file is no longer
  // as it was. `working` is called often, and may throw.
  std::string read_checksum(const std::function<void()>& working);

  // One system call, unless the stamp has moved. The contents then decide if `may_read` and the
  // checksum is known, and otherwise the time of modification.
  bool has_changed(bool may_read);

 private:
  std::optional<FileStamp> look() const;
  bool seems_unwritten(const std::optional<FileStamp>& now) const;
  std::string read_through(const std::function<void()>& working) const;

  std::string path_;
  File kept_;
  FileStamp stamp_;
  FileStamp harmless_;  // the latest under which the contents were the same
  std::mutex reading_;
  mutable std::mutex mutex_;
  std::string checksum_;
};

}  // namespace sortie
