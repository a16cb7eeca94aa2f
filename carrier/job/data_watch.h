#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "carrier/job/watched_file.h"

namespace sortie {

class Job;

// The most that anything waits to have read when the files' stamps could stand in for that.
inline constexpr int64_t kMostAwaitedBytes = int64_t{4} << 30;

// A job's training and validation files, whatever their format: what is in them, and whether that
// changes. Make it before their readers open them.
class DataWatch {
 public:
  using Files = std::vector<WatchedFile*>;

  explicit DataWatch(const Job& job);

  const Files& training() const { return training_; }
  const Files& validation() const { return validation_; }
  const Files& all() const { return all_; }

  // These three find checksums: of the files that take no time, of all others on a thread of its
  // own, and of the rest if they have at most kMostAwaitedBytes.
  void read_small_files();
  void read_in_background();
  void read_unless_huge(const std::function<void()>& working);

  // Whether a file has changed. glance() is for every step. It looks at only one of the files that
  // are not kept open, as their readers check those on each read.
  bool glance();
  bool look_at_all();
  // Names the first file that those have found; empty if there is none.
  const std::string& change() const { return change_; }

 private:
  void look_at(WatchedFile& file);

  std::deque<WatchedFile> files_;
  Files training_;
  Files validation_;
  Files all_;
  Files open_;
  Files small_;
  int64_t bytes_ = 0;
  size_t turn_ = 0;
  std::string change_;
  std::jthread reader_;  // last, so that it ends first
};

}  // namespace sortie
