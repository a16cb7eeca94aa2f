#include "drivers/torch/script_checkpoints.h"

#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>

#include "carrier/folder/output_folder.h"
#include "carrier/folder/room.h"

namespace sortie {

namespace fs = std::filesystem;

std::pair<std::string, std::vector<std::string>> ScriptCheckpoints::find_newest(
    const std::string& out) {
  std::vector<std::string> warnings;
  CheckpointStore store(meeting_, out, CheckpointStore::Use::kReading);
  const auto newest =
      store.open_newest({.warn = [&](const auto& text) { warnings.push_back(text); }});
  return {newest ? shown_path(newest->folder()) : "", warnings};
}

std::string ScriptCheckpoints::lack_of_room(const std::string& out, int64_t bytes) const try {
  const std::string advice = "keep nothing with --no-save";
  const fs::path wanted = store_ ? store_->path() : fs::absolute(out).native();
  fs::path nearest = wanted;
  while (!is_there(nearest)) nearest = nearest.parent_path();
  if (std::error_code error;
      !fs::is_directory(nearest, error) || access(nearest.c_str(), W_OK | X_OK) != 0) {
    return about_file(out, fmt::format("cannot be written. Choose another --out, or {}.", advice));
  }
  if (store_ ? store_->is_keeper() : meeting_.rank() == 0) {
    const int64_t each = store_ ? store_->bytes_here(bytes) : bytes;
    // One stays until the next is whole.
    const bool has_one = !checkpoint_steps(store_ ? wanted : wanted / kCheckpointsFolder).empty();
    check_room(nearest, has_one ? each : 2 * each, has_one ? "a checkpoint" : "two checkpoints",
               advice);
  }
  check_open_files();
  return "";
} catch (const InputError& error) {
  return error.what();
} catch (const RunError& error) {
  return error.what();
}

std::string ScriptCheckpoints::claim(const std::string& out, int64_t steps_done, bool lock) try {
  all_claim(meeting_, [&] {
    if (meeting_.rank() != 0) return;
    out_.emplace(out);
    if (lock && !out_->try_lock()) throw RunError(taken_by_another_run(out));
  });
  if (saves_) store_.emplace(meeting_, out_ ? out_->path() : out);
  all_claim(meeting_, [&] {
    if (store_) {
      store_->continue_after(steps_done);
    } else if (out_) {
      CheckpointFolder(fs::path(out_->path()) / kCheckpointsFolder).set_aside_after(steps_done);
    }
  });
  return "";
} catch (const InputError& error) {
  close(false);
  return error.what();
}

std::string ScriptCheckpoints::save(int64_t step, const Inventory& held, int64_t bytes,
                                    bool changed) {
  store_->make_room(bytes);
  checkpoint::Manifest manifest;
  manifest.set_step(step);
  manifest.set_of_script(true);
  return store_->save(manifest, store_->share_of(held), policy_.keep(), changed ? ".changed-" : "");
}

void ScriptCheckpoints::close(bool succeeded) {
  if (store_ && succeeded) store_->conclude();
  store_.reset();
  out_.reset();
}

std::unique_ptr<StoredCheckpoint> open_script_checkpoint(const std::string& path, bool verify,
                                                         const Meeting& meeting, int ranks) {
  auto stored = std::make_unique<StoredCheckpoint>(path);
  if (!stored->manifest().of_script()) {
    throw InputError(about_file(path, "a job saved this, so it is no checkpoint of a Pipeline."));
  }
  const int readers = stored->manifest().folders() > 1 ? 1 : ranks;
  if (verify) stored->verify(readers, meeting.rank() % readers, [&] { meeting.working(); });
  return stored;
}

}  // namespace sortie
