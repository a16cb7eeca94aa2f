// Copying files and folders between hosts, as a series of changes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/file.h"
#include "sortie/hosts.pb.h"

namespace sortie {

using ChangeSink = std::function<void(wire::FileChange)>;

// Sends the file at `path` under `name`. Returns its size, or nothing if it is gone.
std::optional<int64_t> send_file(const std::string& path, const std::string& name,
                                 const ChangeSink& sink);

// Keeps a copy of a folder up to date.
class FolderSender {
 public:
  explicit FolderSender(std::string folder) : folder_(std::move(folder)) {}

  // Says that the copy already has what the folder has now, and that a run begins there.
  void follow_run() {
    copied_ = scan();
    follows_a_run_ = true;
  }
  // New files go first, in the order in which they were written, and removals last. A run's new
  // result goes to the copy's stage, and then its record, on which the receiver installs it.
  void send_changes(const ChangeSink& sink);

 private:
  struct Stamp {
    uint64_t inode = 0;
    int64_t modified_ns = 0;
    int64_t size = 0;
    bool operator==(const Stamp&) const = default;
  };
  using Listing = std::map<std::string, Stamp>;

  Listing scan() const;
  void send_one(const std::string& name, const Stamp& stamp, const std::string& target,
                const ChangeSink& sink);

  std::string folder_;
  bool follows_a_run_ = false;
  Listing copied_;
  Listing logs_;  // files that only grow, with the size that has been sent
};

// Applies changes to a folder. A file appears whole or not at all. Throws RunError.
class FolderReceiver {
 public:
  // It never removes the files in `kept`.
  explicit FolderReceiver(std::string folder, std::vector<std::string> kept = {})
      : folder_(std::move(folder)), kept_(std::move(kept)) {}

  void apply(const wire::FileChange& change);

 private:
  bool is_kept(const std::string& name) const;
  void remove(const std::string& name) const;
  void install_result() const;

  std::string folder_;
  std::vector<std::string> kept_;
  std::optional<StagedFile> arriving_;
};

}  // namespace sortie
