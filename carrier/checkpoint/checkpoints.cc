#include "carrier/checkpoint/checkpoints.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <random>

#include "base/text.h"
#include "carrier/checkpoint/job_record.h"
#include "carrier/checkpoint/restore.h"
#include "carrier/checkpoint/save.h"
#include "carrier/output/output_folder.h"
#include "carrier/output/reporter.h"
#include "proto/views.h"
#include "runtime/exec/parameters.h"

namespace sortie {
namespace {

namespace fs = std::filesystem;
using Reason = CheckpointFolder::Reason;

constexpr int kUsuallyKept = 3;
constexpr int kWriterNiceness = 10;
// A short stall timeout says nothing of the disk.
constexpr std::chrono::milliseconds kLeastPatience = std::chrono::minutes(10);

std::string fresh_run_word() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace

class Checkpoints::State {
 public:
  State(const PreparedJob& prepared, const CarrierOptions& options, Control& control,
        Reporter* reporter)
      : prepared_(prepared),
        reporter_(reporter),
        settings_(prepared.job.checkpoint()),
        weights_loaded_(!options.resume) {
    if (reporter != nullptr) reporter->claim();
    Meeting meeting(control, options.rank, ranks_of(prepared.plan),
                    std::max(kLeastPatience, stall_timeout(prepared.job)));
    resuming_ = !meeting.broadcast(options.resume ? "resume" : "").empty();
    const std::string run = meeting.broadcast(fresh_run_word());
    const std::string out = meeting.broadcast(options.out.empty() ? "" : fs::absolute(options.out));
    if (!out.empty()) {
      const fs::path own = options.out.empty() ? out : options.out;
      site_.emplace(Site{meeting, CheckpointFolder(own / kCheckpointsFolder, run)});
    }
    resuming_ &= site_.has_value();
    if (reporter == nullptr || resuming_) return;
    if (site_) site_->folder.set_aside_after(0, Reason::kReplaced);
    reporter->start();
  }

  RunPosition begin(const Holder& rank) {
    rank_.emplace(rank);
    if (resuming_) resume();
    if (saved_.step == 0 && !weights_loaded_) rank.load_weights();
    if (!site_ && settings_.has_every())
      warn("no checkpoints will be saved, as there is no --out.");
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

  void step_ended(const RunPosition& position) {
    if (is_due(position)) return save_in_background(position);
    if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      await_save();
    }
  }

  // The run goes on without the checkpoint: ending it would only lose more.
  void await_save() {
    if (!saving_.valid()) return;
    const std::string trouble = saving_.get();
    if (trouble.empty()) return;
    warn(fmt::format("the checkpoint of step {} is not saved, and earlier ones are kept: {}",
                     saved_.step, trouble));
  }

  void run_ended(const RunPosition& position) {
    if (is_periodic() && position.step > 0 && position != saved_) save_in_background(position);
    await_save();
  }

  // Needs no snapshot, for which a job without checkpoints has planned no memory.
  bool save_before_stopping(const RunPosition& position) {
    if (!site_ || !prepared_.plan.has_optimizer()) return false;
    await_save();
    if (!is_periodic()) prepare_saving();
    rank_->catch_up();
    Device& device = rank_->device;
    const DeviceMemory staging = device.allocate_staging(kSavedChunkElements * sizeof(float));
    const std::string trouble = save(position, holdings_, [&](std::span<const float> chunk) {
      device.download(staging.get(), chunk.data(), chunk.size_bytes());
      synchronize(device);
      return std::span(reinterpret_cast<const float*>(staging.get()), chunk.size());
    });
    if (!trouble.empty() && site_->rank() == 0) {
      throw RunError(fmt::format("stopped after step {}, but could not save a checkpoint: {}",
                                 position.step, trouble));
    }
    return true;
  }

  void conclude() const {
    if (!site_) return;
    const bool keeps =
        site_->keepers.empty() ? site_->rank() == 0 : site_->is_keeper(site_->rank());
    if (keeps) site_->folder.remove_replaced();
  }

 private:
  bool is_periodic() const { return site_ && settings_.has_every(); }

  void warn(const std::string& message) const {
    if (reporter_ != nullptr) reporter_->warn(message);
  }

  void resume() {
    const bool any = site_->rank() == 0 && !checkpoint_steps(site_->folder.path()).empty();
    if (!site_->meeting.broadcast(any ? "some" : "").empty()) {
      site_->elect_keepers();
      const checkpoint::Manifest manifest =
          restore_checkpoint(*site_, prepared_, *rank_, [this](const auto& text) { warn(text); });
      saved_ = {manifest.step(), manifest.position().rows_taken(),
                manifest.position().stream_ended()};
      if (site_->is_keeper(site_->rank()))
        site_->folder.set_aside_after(saved_.step, Reason::kDamaged);
    }
    if (saved_.step == 0) refuse_to_pass_over_other_hosts();
    if (reporter_ == nullptr) return;
    reporter_->start(saved_.step);
    if (!any)
      return warn(
          fmt::format("{} has no checkpoint yet, so the job starts fresh.", site_->folder.path()));
    reporter_->note(fmt::format("Resuming after step {}, from {}.", saved_.step,
                                checkpoint_path(site_->folder.path(), saved_.step)));
  }

  // Rank 0 may have moved to a host with an empty disk. A fresh start would then replace the other
  // hosts' checkpoints. Those of a run that rank 0 has seen are of a first save that never ended.
  void refuse_to_pass_over_other_hosts() {
    const fs::path folder = site_->folder.path();
    const std::vector<int64_t> steps = checkpoint_steps(folder);
    const std::string found = site_->meeting.first_complaint(
        steps.empty() ? ""
                      : fmt::format("rank {} has {}", site_->rank(),
                                    printable(checkpoint_path(folder, steps[0]))));
    std::error_code error;
    if (found.empty() || site_->rank() != 0 || fs::exists(folder.parent_path() / kJobFile, error)) {
      return;
    }
    throw InputError(about_file(
        folder.native(),
        fmt::format("rank 0 has no checkpoint here, but {}. Copy all hosts' checkpoints to every "
                    "host. To start afresh, use --overwrite instead of --resume.",
                    found)));
  }

  void prepare_saving() {
    if (site_->keepers.empty()) {
      site_->elect_keepers();
      if (site_->is_keeper(site_->rank())) site_->folder.set_aside_after(0, Reason::kReplaced);
    }
    holdings_ = holdings_to_save(*rank_, site_->keepers);
    if (reporter_ == nullptr) return;
    record_ = record_job(prepared_);
    if (std::ranges::count(site_->keepers, 0) == std::ssize(site_->keepers)) return;
    reporter_->note(
        "The hosts do not share the output folder, so each saves the checkpoint files that its own "
        "ranks need.");
  }

  std::string save(const RunPosition& position, const std::vector<Holding>& holdings,
                   const ChunkView& view) {
    checkpoint::Manifest manifest = record_;
    manifest.set_step(position.step);
    manifest.mutable_position()->set_rows_taken(position.rows);
    manifest.mutable_position()->set_stream_ended(position.stream_ended);
    return save_checkpoint(*site_, std::move(manifest), holdings, view,
                           settings_.has_keep() ? settings_.keep() : kUsuallyKept);
  }

  void save_in_background(const RunPosition& position) {
    await_save();
    rank_->catch_up();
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
      return save(position, snapshot_, [](std::span<const float> chunk) { return chunk; });
    });
  }

  const PreparedJob& prepared_;
  Reporter* reporter_;
  const Checkpoint& settings_;
  bool weights_loaded_;
  bool resuming_ = false;
  std::optional<Site> site_;  // absent without an output folder
  std::optional<Holder> rank_;
  checkpoint::Manifest record_;  // on rank 0
  std::vector<Holding> holdings_;
  std::vector<Holding> snapshot_;
  RunPosition saved_;  // of the latest save, or the checkpoint that was resumed
  // Last, so that it ends before all that it uses.
  std::future<std::string> saving_;
};

Checkpoints::Checkpoints(const PreparedJob& prepared, const CarrierOptions& options,
                         Control& control, Reporter* reporter)
    : state_(std::make_unique<State>(prepared, options, control, reporter)) {}

Checkpoints::~Checkpoints() = default;

RunPosition Checkpoints::begin(const Holder& rank) {
  return state_->begin(rank);
}

bool Checkpoints::is_due(const RunPosition& position) const {
  return state_->is_due(position);
}

void Checkpoints::step_ended(const RunPosition& position) {
  state_->step_ended(position);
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
