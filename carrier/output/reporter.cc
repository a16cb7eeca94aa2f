#include "carrier/output/reporter.h"

#include <fmt/core.h>
#include <glog/logging.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <typeinfo>
#include <utility>

#include "base/text.h"
#include "carrier/job_files.h"
#include "carrier/output/model_folder.h"
#include "carrier/output/output_folder.h"
#include "carrier/output/progress.h"
#include "carrier/output/result_file.h"
#include "carrier/timing/sampling.h"
#include "carrier/timing/time_account.h"
#include "graph/print/print.h"
#include "proto/views.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr int kUsualColumns = 80;

int terminal_columns() {
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : kUsualColumns;
}

// Traces share standard error, and would tear a line that is redrawn.
bool can_redraw() {
  const char* terminal = std::getenv("TERM");
  const bool dumb = terminal != nullptr && std::string_view(terminal) == "dumb";
  return isatty(STDERR_FILENO) == 1 && !dumb && FLAGS_v <= 0;
}

// One write, so that other ranks' lines cannot land inside it.
void print(const std::string& text) {
  if (!text.empty()) std::fwrite(text.data(), 1, text.size(), stderr);
}

std::string describe_updater(const plan::Plan& plan) {
  if (!plan.has_tables()) return "";
  const plan::Tables& tables = plan.tables();
  return (tables.servers() > 0 ? " and " + counted(tables.servers(), "server")
                               : " with remote updates") +
         (tables.staleness() > 0 ? fmt::format(" at staleness {}", tables.staleness()) : "");
}

std::string opening_line(const PreparedJob& prepared) {
  const plan::Plan& plan = prepared.plan;
  const Mesh& mesh = plan.mesh();
  return fmt::format(
      "{} {} on {} (dp {}, pp {}, {}mp {}){}, {}{}.",
      plan.has_optimizer() ? "Training for" : "Running",
      prepared.steps ? counted(*prepared.steps, "step") : "a stream",
      counted(mesh_of(plan).size(), "rank"), mesh.dp(), mesh.pp(),
      mesh.sharding() > 1 ? fmt::format("sharding {}, ", mesh.sharding()) : "", mesh.mp(),
      describe_updater(plan),
      plan.has_optimizer() ? printable(plan.schedule()) + " with " : "forward only, with ",
      counted(plan.micro_batches(), "micro-batch"));
}

// The files that the job reads, which a run might also have written.
std::vector<std::string> inputs_of(Job job) {
  std::vector<std::string> paths;
  for (const JobPath& path : paths_in(job)) {
    for (std::string& file : files_behind(path)) paths.push_back(std::move(file));
  }
  return paths;
}

std::vector<ModelFolder::Parameter> parameters_of(const plan::Plan& plan) {
  std::vector<ModelFolder::Parameter> parameters;
  for (const plan::Param& param : plan.params()) {
    parameters.push_back({param.name(), shape_from(param.shape())});
  }
  return parameters;
}

}  // namespace

void check_streamable(const PreparedJob& prepared) {
  if (prepared.plan.has_optimizer()) return;
  throw InputError(
      "only trained weights can go to a stream, and the job has no optimizer. Its outputs need a "
      "folder: name one with --out.");
}

struct Reporter::State {
  const PreparedJob& prepared;
  std::string path;
  bool overwrite;
  bool quiet;
  Progress progress;
  std::optional<OutputFolder> folder;
  std::string metrics_line;
  bool metrics_failed = false;
  std::unique_ptr<ModelFolder> model;
  std::unique_ptr<ModelStream> stream;

  // Only take_result() uses these while the job runs, so it needs no lock.
  std::unique_ptr<ResultFile> outputs;
  wire::Result piece;
  std::unique_ptr<TimeAccount> times;

  bool training() const { return prepared.plan.has_optimizer(); }
  bool has_result() const { return training() || prepared.plan.fetches_size() > 0; }
  std::string_view result_name() const { return training() ? kModelFile : kOutputsFile; }
  std::string result_path() const {
    const Job& job = prepared.job;
    if (training() && (job.has_model() || job.has_save_shard_bytes())) return path;  // many files
    return std::filesystem::path(path) / result_name();
  }

  void say(std::string_view line) const {
    if (!quiet) print(progress.message(line));
  }
  void warn(const std::string& message) const {
    print(progress.message("warning: " + printable(message)));
  }
  void warn_all(const std::vector<std::string>& messages) const {
    for (const std::string& message : messages) warn(message);
  }

  // Ending the run would lose more than these lines.
  template <typename Write>
  void try_metrics(const Write& write) {
    try {
      write();
    } catch (const RunError& error) {
      if (std::exchange(metrics_failed, true)) return;
      warn(fmt::format("the run goes on, but some steps' metrics are lost: {}", error.what()));
    }
  }

  void finish_folder(const WeightSource& weights) {
    std::vector<std::string> warnings;
    if (model) warnings = model->save(weights);
    if (outputs) outputs->publish();
    // After the result, which a failure here must not cost.
    const std::string account = times->finish();
    warn_all(warnings);
    if (folder) {
      try_metrics([&] { folder->sync_metrics(); });
      folder->conclude(result_name(), inputs_of(prepared.job));
    }
    if (!account.empty()) say(account);
  }

  void finish_stream(const WeightSource& weights, bool saved_in_folder) const {
    try {
      const std::vector<std::string> warnings = stream->save(weights);
      if (!saved_in_folder) warn_all(warnings);
    } catch (const RunError& error) {
      if (!saved_in_folder || typeid(error) != typeid(RunError)) throw;
      throw RunError(fmt::format("{} They are in {}.", error.what(), printable(result_path())));
    }
  }
};

Reporter::Reporter(const PreparedJob& prepared, std::string folder, bool overwrite, bool quiet,
                   std::ostream* weights_out)
    : state_(std::make_unique<State>(
          State{prepared, std::move(folder), overwrite, quiet,
                Progress(prepared.steps, can_redraw() ? terminal_columns : nullptr)})) {
  // Made here, before any other thread can call take_result().
  state_->times = std::make_unique<TimeAccount>(prepared, state_->path);
  if (weights_out != nullptr) {
    state_->stream =
        std::make_unique<ModelStream>(*weights_out, prepared.job, parameters_of(prepared.plan));
  }
  if (state_->path.empty()) return;
  if (state_->training()) {
    state_->model =
        std::make_unique<ModelFolder>(state_->path, prepared.job, parameters_of(prepared.plan));
  } else {
    state_->outputs = make_outputs_file(prepared.plan, state_->result_path());
  }
}

Reporter::~Reporter() {
  print(state_->progress.close());
}

void Reporter::claim() {
  State& state = *state_;
  if (!state.path.empty() && !state.folder) state.folder.emplace(state.path, state.overwrite);
}

void Reporter::start(int64_t steps_done) {
  State& state = *state_;
  claim();
  if (state.folder) state.folder->begin(job_to_text(state.prepared.job), steps_done);
  state.say(opening_line(state.prepared));
  if (!state.folder && !state.stream && state.has_result()) {
    state.say(fmt::format("Nothing will be saved: add --out FOLDER to keep the {}.",
                          state.training() ? "model" : "outputs"));
  }
  if (const auto warning =
          schedule_warning(state.prepared.plan, state.prepared.job.schedule().name())) {
    warn(*warning);
  }
  for (const std::string& warning : sparse_warnings(state.prepared.plan)) warn(warning);
  if (state.prepared.job.trace() && !can_time(state.prepared.plan)) {
    warn("a job with loops is not timed, so there will be no trace.");
  } else if (state.prepared.job.trace() && !state.folder) {
    warn("there will be no trace, as it needs --out FOLDER.");
  }
  if (state.folder && !state.folder->kept_job().empty()) {
    warn(fmt::format("the folder's own {} is kept as {}.", kJobFile,
                     printable(state.folder->kept_job())));
  }
}

void Reporter::step_ended(const StepMetrics& metrics) {
  State& state = *state_;
  if (state.folder) {
    format_metrics(metrics, state.metrics_line);
    state.try_metrics([&] { state.folder->append_metrics(state.metrics_line); });
  }
  if (!state.quiet) print(state.progress.step_ended(metrics));
}

void Reporter::note(const std::string& message) {
  state_->say(printable(message));
}

void Reporter::warn(const std::string& message) {
  state_->warn(message);
}

void Reporter::take_result(const std::string& result) {
  if (!state_->piece.ParseFromString(result)) {
    throw RunError(about_file(state_->result_path(), "a rank sent a piece that cannot be read."));
  }
  if (state_->piece.has_timed_steps()) return state_->times->take(state_->piece.timed_steps());
  if (state_->outputs) state_->outputs->take(state_->piece);
}

void Reporter::finish(const WeightSource& weights) {
  State& state = *state_;
  print(state.progress.close());
  try {
    state.finish_folder(weights);
  } catch (const RunError&) {
    if (state.stream) state.finish_stream(weights, false);
    throw;
  }
  if (state.stream) state.finish_stream(weights, state.folder.has_value());
  std::string saved;
  if (state.folder) {
    saved = " Wrote " +
            printable(state.has_result() ? state.result_path() : state.folder->path(kMetricsFile));
  }
  state.say(fmt::format("{} {}.{}", state.training() ? "Trained for" : "Ran",
                        state.progress.summary(), saved));
}

}  // namespace sortie
