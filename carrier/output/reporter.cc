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
#include "carrier/checkpoint/finished_run.h"
#include "carrier/folder/output_folder.h"
#include "carrier/job/job_files.h"
#include "carrier/output/model_folder.h"
#include "carrier/output/progress.h"
#include "carrier/output/result_file.h"
#include "carrier/timing/time_account.h"
#include "carrier/timing/timed_steps.h"
#include "graph/print/print.h"
#include "proto/views.h"
#include "sortie/errors.h"
#include "sortie/folder_record.pb.h"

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
std::vector<std::string> inputs_of(const PreparedJob& prepared) {
  Job job = prepared.job;
  std::vector<std::string> paths = companion_paths(job, prepared.chat_format);
  for (const JobPath& path : paths_in(job)) {
    for (std::string& file : files_behind(path)) paths.push_back(std::move(file));
  }
  return paths;
}

std::vector<ModelFolder::Parameter> parameters_of(const plan::Plan& plan) {
  std::vector<ModelFolder::Parameter> parameters;
  for (const plan::Param& param : plan.params()) {
    parameters.push_back({param.name(), shape_from(param.shape()), !param.trained()});
  }
  return parameters;
}

// A few rows at a time.
void feed_stored(const WeightFiles& files, const plan::Plan& plan, const WeightSink& sink) {
  std::vector<float> values;
  for (int param = 0; param < plan.params_size(); ++param) {
    const Shape shape = shape_from(plan.params(param).shape());
    const auto parts = static_cast<int>(divide_up(shape.elements(), kWeightPieceElements));
    int64_t first = 0;
    for (int part = 0; part < parts; ++part) {
      const Shard shard(shape, parts > 1 ? Split{.axis = 0} : Split(), parts, part);
      values.resize(shard.local().elements());
      if (values.empty()) continue;
      files.read(plan.params(param).name(), shard, values.data());
      sink(param, first, std::as_bytes(std::span(values)));
      first += std::ssize(values);
    }
  }
}

}  // namespace

void check_streamable(const PreparedJob& prepared) {
  if (prepared.plan.has_optimizer()) return;
  throw InputError(
      "only trained weights can go to a stream, and the job has no optimizer. Its outputs need a "
      "folder: name one with --out.");
}

void check_result(const PreparedJob& prepared) {
  if (prepared.plan.has_optimizer()) {
    const ModelFolder model(prepared.job, parameters_of(prepared.plan), prepared.chat_format);
  } else if (!prepared.job.has_generation()) {
    make_outputs_file(prepared.plan, "");
  }
}

struct Reporter::State {
  const PreparedJob& prepared;
  std::string path;
  bool overwrite;
  bool quiet;
  Progress progress;
  std::unique_ptr<OutputFolder> folder;
  std::string metrics_line;
  bool metrics_failed = false;
  std::unique_ptr<ModelFolder> model;
  std::unique_ptr<ModelStream> stream;
  std::optional<record::FinishedRun> finished;

  // Only take_result() uses these while the job runs, so it needs no lock.
  std::unique_ptr<ResultFile> outputs;
  wire::Result piece;
  std::unique_ptr<TimeAccount> times;

  bool training() const { return prepared.plan.has_optimizer(); }
  bool has_result() const { return training() || prepared.plan.fetches_size() > 0; }
  std::string result_path() const {
    const Job& job = prepared.job;
    const std::filesystem::path name = folder ? folder->name() : path;
    if (training() && (job.has_model() || job.has_save_shard_bytes())) return name;  // many files
    return name / (training() ? kModelFile : has_result() ? kOutputsFile : kMetricsFile);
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

  void publish() const {
    warn_all(folder->publish(inputs_of(prepared), finished ? &*finished : nullptr));
  }

  void save_model(const WeightSource& weights) {
    try {
      model->save(folder->stage(), folder->path(), weights);
    } catch (const Overflow& overflow) {
      // The run has failed, but need not lose its work.
      model->use_f32();
      model->save(folder->stage(), folder->path(), weights);
      if (finished) finished = saved_as_f32(*finished);
      publish();
      throw NotFinite(fmt::format("{} So {} has the weights as f32.", overflow.what(),
                                  printable(result_path())));
    }
  }

  void finish_folder(const WeightSource& weights) {
    if (model) save_model(weights);
    if (outputs) outputs->publish();
    if (folder) {
      try_metrics([&] { folder->sync_metrics(); });
      publish();
    }
    // After the result, which a failure here must not cost.
    const std::string account = times->finish();
    if (folder) folder->conclude();
    if (!account.empty()) say(account);
  }

  void finish_stream(const WeightSource& weights, bool saved_in_folder) const {
    try {
      stream->save(weights);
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
  if (weights_out != nullptr) {
    state_->stream =
        std::make_unique<ModelStream>(*weights_out, prepared.job, parameters_of(prepared.plan));
  }
  if (!state_->path.empty() && state_->training()) {
    state_->model = std::make_unique<ModelFolder>(prepared.job, parameters_of(prepared.plan),
                                                  prepared.chat_format);
  }
}

Reporter::~Reporter() {
  print(state_->progress.close());
}

const OutputFolder* Reporter::claim() {
  State& state = *state_;
  if (!state.path.empty() && !state.folder) {
    state.folder = std::make_unique<OutputFolder>(state.path, state.overwrite);
  }
  return state.folder.get();
}

int64_t Reporter::model_bytes() const {
  return state_->model ? state_->model->bytes() : 0;
}

void Reporter::start(int64_t steps_done) {
  State& state = *state_;
  const OutputFolder* const folder = claim();
  // No rank has a result before rank 0 has joined its first step.
  state.times =
      std::make_unique<TimeAccount>(state.prepared, folder ? folder->path() : "", state.path);
  if (state.folder) state.folder->begin(job_to_text(state.prepared.job), steps_done);
  if (folder != nullptr && !state.training()) {
    state.outputs = make_outputs_file(state.prepared.plan,
                                      std::filesystem::path(folder->stage()) / kOutputsFile);
  }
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
  if (state.folder) state.warn_all(state.folder->kept());
}

void Reporter::steps_ended(const record::FinishedRun& run) {
  state_->finished = run;
}

void Reporter::step_ended(const StepMetrics& metrics) {
  State& state = *state_;
  if (state.folder) {
    if (!state.stream) state.folder->check_exists();  // further steps would all be lost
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
  } catch (const NotFinite&) {
    throw;
  } catch (const RunError&) {
    if (state.stream) state.finish_stream(weights, false);
    throw;
  }
  if (state.stream) state.finish_stream(weights, state.folder != nullptr);
  const std::string saved = state.folder ? " Wrote " + printable(state.result_path()) : "";
  state.say(fmt::format("{} {}.{}", state.training() ? "Trained for" : "Ran",
                        state.progress.summary(), saved));
}

void Reporter::finish_again() {
  const State& state = *state_;
  claim()->conclude();
  state.say(fmt::format("This run has already finished, and its result is {}",
                        printable(state.result_path())));
  if (!state.stream) return;
  const std::unique_ptr<WeightFiles> files = WeightFiles::in_folder(claim()->path());
  state.finish_stream(
      [&](const WeightSink& sink) { feed_stored(*files, state.prepared.plan, sink); }, true);
}

}  // namespace sortie
