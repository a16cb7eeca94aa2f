#pragma once

#include <optional>
#include <string>
#include <vector>

#include "carrier/control/control.h"

namespace sortie {

// The ranks' answers to the hub's question of what they are doing.
class Inquiry {
 public:
  explicit Inquiry(int world_size) : answers_(world_size) {}

  void answer(int rank, Activity activity) { answers_[rank] = std::move(activity); }
  bool complete() const;

  // A line for each rank.
  std::string report() const;
  // In one line, the ranks that the others wait for. If all wait, the first few of them.
  std::string suspects() const;

 private:
  std::string describe(size_t rank) const;

  std::vector<std::optional<Activity>> answers_;
};

}  // namespace sortie
