#include "carrier/job/watched_file.h"

#include <fcntl.h>

#include <algorithm>
#include <vector>

#include "runtime/io/checksum.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int64_t kBlockBytes = 1 << 20;

File open_for_reading(const std::string& path) {
  return {open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), path};
}

}  // namespace

WatchedFile::WatchedFile(const std::string& path, bool keep_open) : path_(path) {
  if (keep_open) kept_ = open_for_reading(path_);
  harmless_ = stamp_ = look().value_or(FileStamp());
}

std::string WatchedFile::checksum() const {
  const std::lock_guard lock(mutex_);
  return checksum_;
}

void WatchedFile::set_checksum(const std::string& known) {
  const std::lock_guard lock(mutex_);
  checksum_ = known;
}

std::string WatchedFile::read_checksum(const std::function<void()>& working) {
  const std::lock_guard one_reader(reading_);
  if (checksum().empty() && seems_unwritten(look())) {
    const std::string found = read_through(working);
    if (seems_unwritten(look())) set_checksum(found);
  }
  return checksum();
}

bool WatchedFile::has_changed(bool may_read) {
  const std::optional<FileStamp> now = look();
  if (now == harmless_) return false;
  if (!now || now->bytes != stamp_.bytes) return true;
  const std::string known = may_read ? checksum() : "";
  if (known.empty() ? !seems_unwritten(now) : read_through([] {}) != known) return true;
  harmless_ = *now;
  return false;
}

std::optional<FileStamp> WatchedFile::look() const {
  return kept_.is_open() ? kept_.stamp() : stamp_of(path_);
}

bool WatchedFile::seems_unwritten(const std::optional<FileStamp>& now) const {
  return now && now->seems_unwritten_since(stamp_);
}

// Empty if the file cannot be read to its former end.
std::string WatchedFile::read_through(const std::function<void()>& working) const {
  const File reopened = kept_.is_open() ? File() : open_for_reading(path_);
  const File& file = kept_.is_open() ? kept_ : reopened;
  std::vector<std::byte> buffer(std::min(kBlockBytes, stamp_.bytes));
  Checksum sum;
  for (int64_t offset = 0; offset < stamp_.bytes; offset += kBlockBytes) {
    working();
    const std::span block(buffer.data(), std::min(kBlockBytes, stamp_.bytes - offset));
    try {
      file.read(offset, block);
    } catch (const RunError&) {
      return "";
    }
    sum.add(block);
  }
  return sum.digits();
}

}  // namespace sortie
