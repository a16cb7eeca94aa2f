#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "launch/ending.h"

namespace sortie {

// A descriptor, on which a command also tells the program that started it why it failed.
inline constexpr const char* kEndingVariable = "SORTIE_ENDING_FD";

// How a command ends on an error: it says why, or tells its launcher, which says it once for all
// ranks. Only the first call counts, as a rank's control thread may give up on it just as it fails
// by itself.
class Farewell {
 public:
  // Runs a whole command, and returns its exit status.
  static int after(const std::function<void(Farewell&)>& command);

  // Speaks to `run` from now on, if that started this process.
  void address_launcher(int rank);
  bool has_launcher() const { return launcher_ >= 0; }

  // Returns the exit status.
  int bid(const std::exception_ptr& error);
  // False if there is no launcher to tell.
  bool tell_launcher(const Ending& ending, const std::string& traceback = "") const;

 private:
  int caller_ = -1;
  int launcher_ = -1;
  int rank_ = 0;
  std::mutex mutex_;
  std::optional<int> status_;
};

}  // namespace sortie
