#include "cli/ssh/file_copy.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "sortie/errors.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;
using wire::FileChange;

constexpr int64_t kPieceBytes = 1 << 20;

RunError cannot(std::string_view action, const std::string& path) {
  const std::string cause = std::generic_category().message(errno);
  return RunError(about_file(path, "cannot " + std::string(action) + " it: " + cause + '.'));
}

// From `first` on, which is 0 for a whole file. Returns where it ended.
std::optional<int64_t> send_from(int64_t first, const std::string& path, const std::string& name,
                                 const ChangeSink& sink) {
  const File file(open(path.c_str(), O_RDONLY | O_CLOEXEC), path);
  struct stat status {};
  if (!file.is_open() && errno == ENOENT) return std::nullopt;
  if (!file.is_open() || fstat(file.descriptor(), &status) != 0) throw cannot("read", path);
  int64_t offset = std::min(first, status.st_size);
  do {
    FileChange change;
    change.set_path(name);
    change.set_offset(offset);
    change.mutable_data()->resize(std::min(kPieceBytes, status.st_size - offset));
    file.read(offset, std::as_writable_bytes(std::span(*change.mutable_data())));
    offset += std::ssize(change.data());
    if (first > 0) {
      change.set_kind(FileChange::APPENDED);
    } else if (offset == status.st_size) {
      change.set_kind(FileChange::LAST_PIECE);
    }
    sink(std::move(change));
  } while (offset < status.st_size);
  return offset;
}

}  // namespace

std::optional<int64_t> send_file(const std::string& path, const std::string& name,
                                 const ChangeSink& sink) {
  return send_from(0, path, name, sink);
}

void FolderSender::send_changes(const ChangeSink& sink) {
  // Whatever took the place of a file that the first scan misses is in the second.
  const Listing earlier = scan();
  const Listing present = scan();
  std::vector<std::pair<std::string, Stamp>> changed;
  for (const auto& [name, stamp] : present) {
    const auto known = copied_.find(name);
    if (known == copied_.end() || known->second != stamp) changed.emplace_back(name, stamp);
  }
  std::ranges::stable_sort(changed, {}, [](const auto& file) { return file.second.modified_ns; });
  for (const auto& [name, stamp] : changed) send_one(name, stamp, sink);

  std::erase_if(copied_, [&](const auto& file) {
    if (earlier.contains(file.first) || present.contains(file.first)) return false;
    FileChange change;
    change.set_kind(FileChange::REMOVED);
    change.set_path(file.first);
    sink(std::move(change));
    logs_.erase(file.first);
    return true;
  });
}

void FolderSender::send_one(const std::string& name, const Stamp& stamp, const ChangeSink& sink) {
  const auto log = logs_.find(name);
  const bool grew =
      log != logs_.end() && log->second.inode == stamp.inode && log->second.size <= stamp.size;
  const auto end = send_from(grew ? log->second.size : 0, fs::path(folder_) / name, name, sink);
  if (!end) return;
  copied_[name] = stamp;
  if (name.ends_with(".jsonl")) logs_[name] = {.inode = stamp.inode, .size = *end};
}

FolderSender::Listing FolderSender::scan() const {
  Listing listing;
  // Not a recursive iterator, which gives up if a folder is removed under it.
  for (std::vector<fs::path> pending{folder_}; !pending.empty();) {
    const fs::path folder = std::move(pending.back());
    pending.pop_back();
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
      struct stat status {};
      const fs::path& path = entry->path();
      if (path.extension() == ".partial" || lstat(path.c_str(), &status) != 0) continue;
      if (S_ISDIR(status.st_mode)) pending.push_back(path);
      if (!S_ISREG(status.st_mode)) continue;
      const uint64_t modified =
          static_cast<uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000U + status.st_mtim.tv_nsec;
      listing[path.lexically_relative(folder_)] = {status.st_ino, static_cast<int64_t>(modified),
                                                   status.st_size};
    }
  }
  return listing;
}

void FolderReceiver::apply(const FileChange& change) {
  const fs::path name = change.path();
  if (name.empty() || name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0) {
    throw RunError(about_file(change.path(), "another host named a file outside the folder."));
  }
  if (change.kind() == FileChange::REMOVED) return remove(name);
  const fs::path path = folder_ / name;
  const std::span data = std::as_bytes(std::span(change.data()));
  if (change.kind() == FileChange::APPENDED) {
    const File file(open(path.c_str(), O_WRONLY | O_CLOEXEC), path);
    if (!file.is_open()) throw cannot("write", path);
    return file.write(change.offset(), data);
  }
  if (change.offset() == 0 || !arriving_) {
    fs::create_directories(path.parent_path());
    arriving_.emplace(path);
  }
  arriving_->file().write(change.offset(), data);
  if (change.kind() != FileChange::LAST_PIECE) return;
  fs::create_directories(path.parent_path());  // another host's removal may have taken it
  arriving_->publish();
  arriving_.reset();
}

void FolderReceiver::remove(const std::string& name) const {
  std::error_code ignored;
  const fs::path folder = folder_;
  const auto is_this = [&](const std::string& file) {
    return fs::equivalent(file, folder / name, ignored);
  };
  if (std::ranges::any_of(kept_, is_this)) return;
  // The file, and then the folders that it leaves empty.
  for (fs::path path = name; !path.empty() && fs::remove(folder / path, ignored);) {
    path = path.parent_path();
  }
}

}  // namespace sortie
