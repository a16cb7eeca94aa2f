#include "cli/restarts.h"

#include <fmt/core.h>

#include <filesystem>

#include "base/text.h"
#include "carrier/control/control.h"
#include "carrier/output/output_folder.h"
#include "cli/say.h"
#include "cli/standard_output.h"

namespace sortie {
namespace {

// A run writes its job as it claims the output folder.
std::filesystem::file_time_type claim_time(const std::string& out) {
  std::error_code absent;
  return std::filesystem::last_write_time(std::filesystem::path(out) / kJobFile, absent);
}

}  // namespace

void run_with_restarts(Invocation asked, int most, SignalWatch& signals, const OutputRelay* relay,
                       const std::function<void(const Invocation&)>& attempt) {
  const std::filesystem::file_time_type earlier_claim = claim_time(asked.out);
  for (int restarts = 0;; ++restarts) {
    try {
      return attempt(asked);
    } catch (const Stopped&) {
      throw;
    } catch (const RunError& failure) {
      if (most == 0 || signals.interrupted() || signals.stop_requested()) throw;
      if (relay != nullptr && relay->has_begun()) {
        throw RunError(fmt::format(
            "no restart, as weights have already gone to standard output: {}", failure.what()));
      }
      if (restarts == most) {
        throw RunError(
            fmt::format("giving up after {}: {}", counted(most, "restart"), failure.what()));
      }
      say(failure.what());
    }
    // Until this run has claimed the folder, the checkpoints in it are those of the one it
    // replaces.
    if (!asked.out.empty() && (!asked.overwrite || claim_time(asked.out) != earlier_claim)) {
      asked.overwrite = false;
      asked.resume = true;
    }
    say(fmt::format("restart {} of {}, from {}.", restarts + 1, most,
                    asked.resume ? "the last checkpoint" : "the beginning"));
  }
}

}  // namespace sortie
