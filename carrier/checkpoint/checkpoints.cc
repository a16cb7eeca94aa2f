#include "carrier/checkpoint/checkpoints.h"

#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <future>
#include <random>
#include <set>

#include "base/text.h"
#include "carrier/checkpoint/finished_run.h"
#include "carrier/checkpoint/job_record.h"
#include "carrier/checkpoint/manifest.h"
#include "carrier/checkpoint/policy.h"
#include "carrier/checkpoint/restore.h"
#include "carrier/checkpoint/save.h"
#include "carrier/folder/folder_files.h"
#include "carrier/folder/output_folder.h"
#include "carrier/folder/room.h"
#include "carrier/job/copies.h"
#include "carrier/output/reporter.h"
#include "proto/views.h"
#include "runtime/state/parameters.h"
#include "runtime/tables/table_shard.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;
using Reason = CheckpointFolder::Reason;

using Clock = std::chrono::steady_clock;

constexpr int kWriterNiceness = 10;
// A short stall timeout says nothing of the disk.
constexpr std::chrono::milliseconds kLeastPatience = std::chrono::minutes(10);

std::string fresh_run_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

// Such a checkpoint could not be resumed, and would displace those that can. Empty if all is well.
std::string find_non_finite(const plan::Plan& plan, const std::vector<Holding>& holdings,
                            const ChunkView& view, const Meeting& meeting) {
  std::set<std::string_view> trained;
  for (const plan::Param& param : plan.params()) {
    if (param.trained()) trained.insert(param.name());
  }
  for (const Holding& holding : holdings) {
    if (holding.slot != kWeightSlot || !trained.contains(holding.parameter)) continue;
    const int64_t elements = holding.placement.elements;
    for (int64_t first = 0; first < elements; first += kSavedChunkElements) {
      meeting.working();
      const std::span<const float> chunk(holding.values + first,
                                         std::min(kSavedChunkElements, elements - first));
      const auto is_finite = [](float value) { return std::isfinite(value); };
      if (std::ranges::all_of(view(holding, chunk), is_finite)) continue;
      return fmt::format("parameter {} is not finite.", quote(holding.parameter));
    }
  }
  return "";
}

// They are gone, and prepare_run() has counted on a checkpoint instead.
bool lacks_first_weights(const PreparedJob& prepared) {
  const Job& job = prepared.job;
  return !prepared.weights &&
         (job.has_weights() || (job.has_model() && !prepared.program.param(0).has_init()));
}

}  // namespace

class Checkpoints::State {
 public:
  State(const PreparedJob& prepared, const CarrierOptions& options, Control& control,
        Reporter* reporter)
      : prepared_(prepared),
        reporter_(reporter),
        settings_(prepared.job.checkpoint()),
        policy_(settings_),
        weights_loaded_(!options.resume) {
    const OutputFolder* const claimed = reporter != nullptr ? reporter->claim() : nullptr;
    if (claimed != nullptr) {
      run_ = describe_run(prepared);
      finished_ =
          options.resume && has_result_of(claimed->path(), prepared, run_, options.overwrite);
      if (!finished_ && !prepared.plan.has_optimizer()) {
        check_room_for_outputs(claimed->path(), prepared);
      }
    }
    Meeting meeting(control, options.rank, ranks_of(prepared.plan),
                    std::max(kLeastPatience, stall_timeout(prepared.job)));
    compare_copies(prepared, meeting);
    const std::string task = meeting.broadcast(finished_ ? "none" : options.resume ? "resume" : "");
    finished_ = task == "none";
    const std::string run = meeting.broadcast(fresh_run_word());
    const std::string out = meeting.broadcast(claimed ? fs::absolute(claimed->name()) : "");
    saves_ = !out.empty() && prepared.plan.has_optimizer() && !finished_;
    resuming_ = saves_ && task == "resume";
    if (claimed != nullptr || saves_) {
      const fs::path own = claimed != nullptr
                               ? claimed->path()
                               : pinned_.emplace(options.out.empty() ? out : options.out).path();
      had_folder_ = is_there(own / kCheckpointsFolder);
      site_.emplace(Site{meeting, CheckpointFolder(own / kCheckpointsFolder, run)});
    }
    if (saves_) {
      site_->elect_keepers([&] {
        if (pinned_) lock_output_folder(*pinned_);
      });
      if (is_keeper()) check_disk();
      site_->meeting.barrier();  // a refusal changes no folder
    }
    if (finished_ || resuming_) return;
    if (is_keeper()) site_->folder.set_aside_after(0, Reason::kReplaced);
    if (reporter != nullptr) reporter->start();
  }

  ~State() {
    if (saving_.valid()) saving_.wait();
    if (is_keeper() && !had_folder_) rmdir(site_->folder.path().c_str());  // if it is empty
  }

  bool is_finished() const { return finished_; }

  RunPosition begin(const Holder& rank) {
    rank_.emplace(rank);
    if (site_) check_open_files();
    if (resuming_) resume();
    if (saved_.step == 0 && lacks_first_weights(prepared_)) {
      throw InputError("the job's weights cannot be read, and there is no checkpoint to resume.");
    }
    if (saved_.step == 0 && !weights_loaded_) rank.load_weights();
    if (!saves_ && (settings_.has_every() || settings_.minutes() > 0))
      warn("no checkpoints will be saved, as there is no --out.");
    saved_at_ = Clock::now();
    if (!is_periodic()) return saved_;
    prepare_saving();
    int64_t elements = 0;
    for (const Holding& holding : holdings_) elements += holding.placement.elements;
    auto* memory = reinterpret_cast<float*>(rank.allocate_staging(elements * sizeof(float)));
    snapshot_ = holdings_;
    for (Holding& copy : snapshot_)
      copy.values = std::exchange(memory, memory + copy.placement.elements);
    return saved_;
  }

  bool is_due(const RunPosition& position) const {
    return is_periodic() && position.step % settings_.every() == 0;
  }

  bool is_overdue() const {
    return saves_ && reporter_ != nullptr && policy_.interval.count() > 0 &&
           Clock::now() - saved_at_ >= policy_.interval;
  }

  void save(const RunPosition& position) {
    if (is_periodic()) {
      save_in_background(position);
    } else {
      warn_of(save_at_once(position));
    }
    saved_at_ = Clock::now();
  }

  void poll() {
    if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      await_save();
    }
  }

  void await_save() {
    if (saving_.valid()) warn_of(saving_.get());
  }

  void run_ended(const RunPosition& position) {
    if (is_periodic() && position.step > 0 && position != saved_) save_in_background(position);
    await_save();
    if (reporter_ == nullptr) return;
    record::FinishedRun finished = run_;
    *finished.mutable_manifest() = manifest_at(position);
    finished.mutable_manifest()->mutable_model()->clear_path();  // it need not be UTF-8
    reporter_->steps_ended(finished);
  }

  bool save_before_stopping(const RunPosition& position) {
    if (!saves_) return false;
    await_save();
    if (position == saved_ && !unsaved_) return position.step > 0;
    const std::string trouble = save_at_once(position);
    if (!trouble.empty() && site_->rank() == 0) {
      throw RunError(fmt::format("stopped after step {}, but could not save a checkpoint: {}",
                                 position.step, trouble));
    }
    return true;
  }

  void conclude() const {
    if (is_keeper()) site_->folder.remove_replaced();
  }

 private:
  bool is_periodic() const { return saves_ && settings_.has_every(); }

  // Whether this rank looks after the folder that it sees.
  bool is_keeper() const {
    return site_ && (site_->keepers.empty() ? site_->rank() == 0 : site_->is_keeper(site_->rank()));
  }

  void warn(const std::string& message) const {
    if (reporter_ != nullptr) reporter_->warn(message);
  }

  // The run goes on without the checkpoint: ending it would only lose more.
  void warn_of(const std::string& trouble) {
    unsaved_ = !trouble.empty();
    if (!unsaved_) return;
    warn(fmt::format("the checkpoint of step {} is not saved, and earlier ones are kept: {}",
                     saved_.step, trouble));
  }

  void check_disk() {
    const int64_t model = reporter_ != nullptr ? reporter_->model_bytes() : 0;
    const std::string warning = policy_.fit_to_disk(prepared_, *site_, model, resuming_);
    if (!warning.empty()) warn(warning);
  }

  void resume() {
    const bool any = site_->rank() == 0 && !checkpoint_steps(site_->folder.path()).empty();
    if (!site_->meeting.broadcast(any ? "some" : "").empty()) {
      const checkpoint::Manifest manifest =
          restore_checkpoint(*site_, prepared_, *rank_, [this](const auto& text) { warn(text); });
      saved_ = {manifest.step(), manifest.position().rows_taken(),
                manifest.position().stream_ended()};
      if (is_keeper()) site_->folder.set_aside_after(saved_.step, Reason::kDamaged);
    } else {
      refuse_to_pass_over_other_hosts();
      if (is_keeper()) site_->folder.set_aside_after(0, Reason::kReplaced);
    }
    if (reporter_ == nullptr) return;
    reporter_->start(saved_.step);
    const std::string folder = shown_path(site_->folder.path());
    if (!any)
      return warn(fmt::format("{} has no checkpoint yet, so the job starts fresh.", folder));
    reporter_->note(fmt::format("Resuming after step {}, from {}.", saved_.step,
                                checkpoint_path(folder, saved_.step)));
  }

  // Rank 0 may have moved to a host with an empty disk. A fresh start would then replace the other
  // hosts' checkpoints. Those of a run that rank 0 has seen are of a first save that never ended.
  void refuse_to_pass_over_other_hosts() {
    const fs::path folder = site_->folder.path();
    const std::vector<int64_t> steps = checkpoint_steps(folder);
    const std::string found = site_->meeting.first_complaint(
        steps.empty()
            ? ""
            : fmt::format("rank {} has {}", site_->rank(),
                          printable(checkpoint_path(shown_path(folder.native()), steps[0]))));
    std::error_code error;
    if (found.empty()) return;
    if (site_->rank() != 0 || fs::exists(folder.parent_path() / kJobFile, error)) {
      return site_->meeting.barrier();  // no keeper may act before rank 0 has decided
    }
    throw InputError(about_file(
        folder.native(),
        fmt::format("rank 0 has no checkpoint here, but {}. Copy all hosts' checkpoints to every "
                    "host. To start afresh, use --overwrite instead of --resume.",
                    found)));
  }

  void prepare_saving() {
    if (std::exchange(prepared_saving_, true)) return;
    holdings_ = holdings_to_save(*rank_, site_->keepers);
    if (reporter_ == nullptr) return;
    if (std::ranges::count(site_->keepers, 0) == std::ssize(site_->keepers)) return;
    reporter_->note(
        "The hosts do not share the output folder, so each saves the checkpoint files that its own "
        "ranks need.");
  }

  checkpoint::Manifest manifest_at(const RunPosition& position) const {
    checkpoint::Manifest manifest = run_.manifest();
    if (site_->rank() == 0) complete_record(prepared_, manifest, [&] { site_->meeting.working(); });
    manifest.set_step(position.step);
    manifest.mutable_position()->set_rows_taken(position.rows);
    manifest.mutable_position()->set_stream_ended(position.stream_ended);
    return manifest;
  }

  std::string write(const RunPosition& position, const std::vector<Holding>& holdings,
                    const ChunkView& view) {
    Meeting& meeting = site_->meeting;
    std::string trouble =
        meeting.first_complaint(find_non_finite(prepared_.plan, holdings, view, meeting));
    if (!trouble.empty()) return trouble;
    return save_checkpoint(*site_, manifest_at(position), holdings, std::move(ops_), view,
                           policy_.keep);
  }

  // Needs no snapshot, for which only a job with `checkpoint.every` has planned memory. It only
  // reads, so the moment at which the clock calls for it changes no later bit.
  std::string save_at_once(const RunPosition& position) {
    prepare_saving();
    ops_ = OpSnapshot(*rank_);
    saved_ = position;
    Device& device = rank_->device;
    const DeviceMemory staging = device.allocate_staging(kSavedChunkElements * sizeof(float));
    return write(position, holdings_, [&](const Holding& holding, std::span<const float> chunk) {
      auto* const copy = reinterpret_cast<float*>(staging.get());
      if (holding.table != nullptr) {
        holding.table->read_stored(chunk, copy);
      } else if (holding.on_host) {
        return chunk;
      } else {
        device.download(copy, chunk.data(), chunk.size_bytes());
        synchronize(device);
      }
      return std::span<const float>(copy, chunk.size());
    });
  }

  void save_in_background(const RunPosition& position) {
    await_save();
    rank_->catch_up();
    ops_ = OpSnapshot(*rank_);
    for (size_t i = 0; i < holdings_.size(); ++i) {
      const Holding& holding = holdings_[i];
      if (holding.on_host) {
        std::copy_n(holding.values, holding.placement.elements, snapshot_[i].values);
      } else {
        rank_->device.download(snapshot_[i].values, holding.values,
                               holding.placement.elements * sizeof(float));
      }
    }
    synchronize(rank_->device);
    saved_ = position;
    saving_ = std::async(std::launch::async, [this, position] {
      // On Linux this lowers one thread, which then writes mostly while the rank waits for others.
      setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + kWriterNiceness);
      return write(position, snapshot_,
                   [](const Holding&, std::span<const float> chunk) { return chunk; });
    });
  }

  const PreparedJob& prepared_;
  Reporter* reporter_;
  const Checkpoint& settings_;
  CheckpointPolicy policy_;
  bool weights_loaded_;
  bool finished_ = false;
  bool saves_ = false;  // the job trains, and has an output folder
  bool resuming_ = false;
  bool had_folder_ = false;
  bool prepared_saving_ = false;
  bool unsaved_ = false;                // the latest save failed
  std::optional<PinnedFolder> pinned_;  // rank 0's is its reporter's
  std::optional<Site> site_;            // absent if this rank has no use for a folder
  std::optional<Holder> rank_;
  record::FinishedRun run_;  // on rank 0
  std::vector<Holding> holdings_;
  std::vector<Holding> snapshot_;
  OpSnapshot ops_;
  RunPosition saved_;  // of the latest save, or the checkpoint that was resumed
  Clock::time_point saved_at_;
  std::future<std::string> saving_;
};

Checkpoints::Checkpoints(const PreparedJob& prepared, const CarrierOptions& options,
                         Control& control, Reporter* reporter)
    : state_(std::make_unique<State>(prepared, options, control, reporter)) {}

Checkpoints::~Checkpoints() = default;

bool Checkpoints::is_finished() const {
  return state_->is_finished();
}

RunPosition Checkpoints::begin(const Holder& rank) {
  return state_->begin(rank);
}

bool Checkpoints::is_due(const RunPosition& position) const {
  return state_->is_due(position);
}

bool Checkpoints::is_overdue() const {
  return state_->is_overdue();
}

void Checkpoints::save(const RunPosition& position) {
  state_->save(position);
}

void Checkpoints::poll() {
  state_->poll();
}

void Checkpoints::await_save() {
  state_->await_save();
}

void Checkpoints::run_ended(const RunPosition& position) {
  state_->run_ended(position);
}

bool Checkpoints::save_before_stopping(const RunPosition& position) {
  return state_->save_before_stopping(position);
}

void Checkpoints::conclude() {
  state_->conclude();
}

}  // namespace sortie
