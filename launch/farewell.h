#pragma once

#include <exception>
#include <mutex>
#include <optional>

namespace sortie {

// How a command ends on an error: it says why, or tells its launcher, which says it once for all
// ranks. Only the first call counts, as a rank's control thread may give up on it just as it fails
// by itself.
class Farewell {
 public:
  // `last_words` is a descriptor, or -1 where `run` did not start this process.
  void address_to(int last_words, int rank);
  bool has_launcher() const { return last_words_ >= 0; }

  // Returns the exit status.
  int bid(const std::exception_ptr& error);

 private:
  int last_words_ = -1;
  int rank_ = 0;
  std::mutex mutex_;
  std::optional<int> status_;
};

}  // namespace sortie
