#include "carrier/checkpoint/restore.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "carrier/checkpoint/job_record.h"
#include "carrier/checkpoint/op_states.h"
#include "carrier/checkpoint/stored_checkpoint.h"
#include "carrier/state/holdings.h"
#include "runtime/state/parameters.h"

namespace sortie {
namespace {

constexpr int64_t kRestoredChunkElements = 1 << 20;

// Returns the first rank's finding of damage, if any has one.
std::string all_read(Meeting& meeting, const std::function<void()>& read) {
  std::string damage;
  try {
    read();
  } catch (const DamagedCheckpoint& error) {
    damage = error.what();
    if (meeting.rank() != 0) damage += fmt::format(" (Seen by rank {}.)", meeting.rank());
  }
  return meeting.first_complaint(damage);
}

void load(StoredCheckpoint& stored, const Holder& rank, const Meeting& meeting) {
  Device& device = rank.device;
  const DeviceMemory staging = device.allocate_staging(
      device.shares_host_memory() ? 0 : kRestoredChunkElements * sizeof(float));
  for (const Holding& holding : holdings_of(rank)) {
    const int64_t elements = holding.placement.elements;
    const bool direct = holding.on_host || device.shares_host_memory();
    std::string slot = holding.slot;
    if (slot == kAverageSlot && !stored.has(holding.parameter, slot)) slot = kWeightSlot;
    if (!stored.has(holding.parameter, slot)) {
      if (direct) std::fill_n(holding.values, elements, 0.0F);
      if (!direct) device.fill(holding.values, std::byte{0}, elements * sizeof(float));
      continue;
    }
    for (int64_t first = 0; first < elements; first += kRestoredChunkElements) {
      meeting.working();
      const Range chunk{first, std::min(kRestoredChunkElements, elements - first)};
      float* values = direct ? holding.values + first : reinterpret_cast<float*>(staging.get());
      stored.read(holding.parameter, slot, holding.placement.part(chunk), values);
      if (direct) continue;
      device.upload(holding.values + first, values, chunk.size * sizeof(float));
      synchronize(device);
    }
  }
}

// Throws InputError on rank 0 if any rank has a refusal.
void refuse_together(Meeting& meeting, const std::string& path, const std::string& own) {
  const std::string refusal = meeting.first_complaint(own);
  if (refusal.empty()) return;
  if (meeting.rank() == 0) throw InputError(about_file(path, "cannot resume, as " + refusal));
  meeting.barrier();  // until that failure arrives
}

// No hook is called unless the run can go on. One that has no step left needs no state.
void restore_ops(OpRestorer& ops, const StoredCheckpoint& stored, const PreparedJob& prepared,
                 Meeting& meeting, std::vector<std::string>& warnings) {
  const checkpoint::Manifest& saved = stored.manifest();
  const bool goes_on = !saved.position().stream_ended() && prepared.steps != saved.step();
  refuse_together(meeting, stored.folder(), goes_on ? ops.refusal() : "");
  refuse_together(meeting, stored.folder(), ops.load());
  const std::string warning = meeting.first_complaint(goes_on ? ops.warning() : "");
  if (!warning.empty()) warnings.push_back(warning);
}

// Returns what is damaged, or nothing.
std::string try_step(Site& site, int64_t step, const PreparedJob& prepared, const Holder& rank,
                     std::optional<StoredCheckpoint>& stored, std::vector<std::string>& warnings) {
  Meeting& meeting = site.meeting;
  const std::string path = checkpoint_path(site.folder.path(), step);
  std::string damage = all_read(meeting, [&] {
    if (stored.emplace(path).manifest().step() == step) return;
    throw DamagedCheckpoint(
        about_file(path, fmt::format("it holds step {}.", stored->manifest().step())));
  });
  if (!damage.empty()) return damage;

  if (site.rank() == 0) warnings = compare_with_job(stored->manifest(), path, prepared);
  const std::string checksum = meeting.broadcast(stored->manifest().checksum());
  damage = all_read(meeting, [&] {
    if (stored->manifest().checksum() != checksum) {
      throw DamagedCheckpoint(about_file(path, "it is of another run than that on rank 0's host."));
    }
    const auto own = site.keepers.begin() + site.rank();
    stored->verify(static_cast<int>(std::ranges::count(site.keepers, *own)),
                   static_cast<int>(std::count(site.keepers.begin(), own, *own)),
                   [&] { meeting.working(); });
  });
  if (!damage.empty()) return damage;
  std::optional<OpRestorer> ops;
  damage = all_read(meeting, [&] {
    load(*stored, rank, meeting);
    ops.emplace(*stored, rank);
  });
  if (damage.empty()) restore_ops(*ops, *stored, prepared, meeting, warnings);
  return damage;
}

}  // namespace

checkpoint::Manifest restore_checkpoint(Site& site, const PreparedJob& prepared, const Holder& rank,
                                        const std::function<void(const std::string&)>& warn) {
  std::vector<int64_t> steps;
  if (site.rank() == 0) steps = checkpoint_steps(site.folder.path());
  std::string newest_damage;
  for (size_t tried = 0;; ++tried) {
    if (site.rank() == 0 && tried == steps.size()) {
      throw InputError(fmt::format(
          "no checkpoint can be resumed. The newest: {} To start afresh, use --overwrite instead "
          "of --resume.",
          newest_damage));
    }
    const std::string step =
        site.meeting.broadcast(steps.empty() ? "" : std::to_string(steps[tried]));
    std::optional<StoredCheckpoint> stored;
    std::vector<std::string> warnings;
    const std::string damage = try_step(site, std::stoll(step), prepared, rank, stored, warnings);
    if (damage.empty()) {
      std::ranges::for_each(warnings, warn);
      return stored->manifest();
    }
    warn(fmt::format("the checkpoint of step {} is damaged: {}", step, damage));
    if (tried == 0) newest_damage = damage;
  }
}

}  // namespace sortie
