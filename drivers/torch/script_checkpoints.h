#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "carrier/checkpoint/policy.h"
#include "carrier/checkpoint/store.h"

namespace sortie {

// The checkpoints of one chain. Only its owner knows what they hold, and a run that was given no
// output folder gets one only with its first. All ranks make the same calls, with the same `out`.
class ScriptCheckpoints {
 public:
  ScriptCheckpoints(Meeting& meeting, const Checkpoint& settings, bool saves)
      : meeting_(meeting), policy_(settings), saves_(saves) {}

  CheckpointPolicy& policy() { return policy_; }

  // The path of the newest that is sound, or nothing, and warnings of those that are not. Throws
  // like CheckpointStore::open_newest().
  std::pair<std::string, std::vector<std::string>> find_newest(const std::string& out);
  // Why this rank could not save checkpoints of that size, or nothing. Needs no other rank.
  std::string lack_of_room(const std::string& out, int64_t bytes) const;

  // Rank 0 must have locked `out`, unless it is to do so here. Returns on all ranks why it is not
  // to be had, or nothing.
  std::string claim(const std::string& out, int64_t steps_done, bool lock);

  // These three only after claim().
  std::string out() const { return out_ ? out_->name() : ""; }  // where rank 0 has it now
  bool is_keeper() const { return store_->is_keeper(); }
  // Returns why it is not saved, or nothing. Older ones give way if the disk lacks room for the
  // `bytes` of all ranks. No run resumes from one whose weights have `changed` since the step.
  std::string save(int64_t step, const Inventory& held, int64_t bytes, bool changed);

  void close(bool succeeded);

 private:
  Meeting& meeting_;
  CheckpointPolicy policy_;
  bool saves_;
  std::optional<PinnedFolder> out_;  // on rank 0
  std::optional<CheckpointStore> store_;
};

// With `verify`, the ranks share out the reading of all its checksums. Throws InputError.
std::unique_ptr<StoredCheckpoint> open_script_checkpoint(const std::string& path, bool verify,
                                                         const Meeting& meeting, int ranks);

}  // namespace sortie
