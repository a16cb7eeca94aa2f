#include "carrier/checkpoint/policy.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "base/text.h"
#include "carrier/checkpoint/job_record.h"
#include "carrier/folder/room.h"
#include "proto/views.h"
#include "runtime/io/pinned_folder.h"

namespace sortie {
namespace {

constexpr int kUsuallyKept = 3;
constexpr double kUsualMinutes = 15;

// Of this keeper's folder. With several folders it is the least, as replicas then save a copy each.
int64_t checkpoint_bytes(const plan::Plan& plan, const Site& site) {
  int64_t elements = 0;
  for (const plan::Param& param : plan.params()) {
    const int64_t slots = std::ssize(slots_of(param, plan.optimizer()));
    elements += slots * shape_from(param.shape()).elements();
  }
  const int64_t of_a_rank = elements / std::ssize(site.keepers) * int64_t{sizeof(float)};
  return std::max<int64_t>(1, of_a_rank * std::ranges::count(site.keepers, site.rank()));
}

}  // namespace

CheckpointPolicy::CheckpointPolicy(const Checkpoint& settings)
    : interval(settings.has_minutes() || settings.has_every() ? settings.minutes() : kUsualMinutes),
      keep(settings.has_keep() ? settings.keep() : kUsuallyKept) {}

std::string CheckpointPolicy::fit_to_disk(const PreparedJob& prepared, const Site& site,
                                          int64_t model_bytes, bool resuming) {
  const Checkpoint& settings = prepared.job.checkpoint();
  const std::string& folder = site.folder.path();
  const std::string out = std::filesystem::path(folder).parent_path();
  check_room_for_model(out, model_bytes);
  const int64_t model = is_on_same_disk(folder, out) ? model_bytes : 0;
  const int64_t each = checkpoint_bytes(prepared.plan, site);
  const std::vector<int64_t> saved = resuming ? checkpoint_steps(folder) : std::vector<int64_t>();

  // A new checkpoint is whole before an old one goes, so the disk must hold one more than is kept.
  if (!settings.has_every() && !settings.has_minutes() && !settings.has_keep()) {
    const int64_t places = (free_bytes_at(folder) - model) / each + std::ssize(saved);
    keep = static_cast<int>(std::clamp<int64_t>(places - 1, 1, keep));
    if (places >= 2) return "";
    interval = Minutes::zero();
    return fmt::format(
        "beside the model, the disk of {} has no space for two checkpoints of {}. Only a request "
        "to stop will save one.",
        shown_path(out), format_bytes(each));
  }
  const bool timed = interval > Minutes::zero();
  if (!timed && !settings.has_every()) return "";
  int64_t more = std::max<int64_t>(1, int64_t{keep} + 1 - std::ssize(saved));
  if (!timed && prepared.steps) {
    const int64_t done = saved.empty() ? 0 : saved[0];
    if (done >= *prepared.steps) return "";
    more = std::min(more, divide_up(*prepared.steps, settings.every()) - done / settings.every());
  }
  more = std::min(more, (INT64_MAX - model) / each);
  check_room(folder, model + more * each,
             (model > 0 ? "the model and " : "") + counted(more, "checkpoint"),
             "lower --checkpoint-keep");
  return "";
}

}  // namespace sortie
