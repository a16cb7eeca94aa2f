#pragma once

#include <functional>
#include <vector>

#include "carrier/control/meeting.h"
#include "carrier/folder/checkpoint_folder.h"

namespace sortie {

// Where the ranks keep their checkpoints: in one folder, or in one on each host.
struct Site {
  Meeting meeting;
  CheckpointFolder folder;
  // By rank: the keeper of the folder that it sees. Rank 0 keeps its own. Empty until elected.
  std::vector<int> keepers = {};

  int rank() const { return meeting.rank(); }
  bool is_keeper(int other) const { return keepers[other] == other; }

  // Makes the folders, and finds out which ranks see the same one. All ranks call it. A keeper
  // calls `lock` before it changes anything there.
  void elect_keepers(const std::function<void()>& lock);
};

}  // namespace sortie
