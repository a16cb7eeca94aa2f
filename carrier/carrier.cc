#include "carrier/carrier.h"

#include <fmt/core.h>
#include <glog/logging.h>

#include "base/random.h"
#include "carrier/results.h"
#include "carrier/steps.h"
#include "graph/print/print.h"

namespace sortie {
namespace {

std::string digest(const google::protobuf::Message& message) {
  return fmt::format("{:016x}", random_key(0, message.SerializeAsString()));
}

// Paths are left out, as hosts may keep the same files in different places.
std::map<std::string, std::string> fingerprint(const PreparedJob& prepared) {
  Job job = prepared.job;
  job.clear_weights();
  job.clear_threads();
  job.mutable_model()->clear_path();
  job.mutable_data()->clear_path();
  job.mutable_validation()->clear_path();
  const auto rows = [](const std::unique_ptr<Dataset>& data) { return data ? data->rows() : 0; };
  return {{"version", SORTIE_VERSION},
          {"mesh", to_string(mesh_of(prepared.plan).degrees())},
          {"job", digest(job)},
          {"plan", digest(prepared.plan)},
          {"data", fmt::format("{} + {} rows", rows(prepared.data), rows(prepared.validation))}};
}

ControlOptions control_options(const PreparedJob& prepared, const CarrierSetup& setup) {
  ControlOptions options{.rank = setup.options.rank,
                         .world_size = mesh_of(prepared.plan).size(),
                         .master = setup.options.master,
                         .listener = setup.listener,
                         .token = setup.token};
  if (options.rank < 0 || options.rank >= options.world_size) {
    throw InputError(fmt::format("there is no rank {}: the mesh has ranks 0 to {}.", options.rank,
                                 options.world_size - 1));
  }
  if (options.world_size > 1) options.fingerprint = fingerprint(prepared);
  if (prepared.job.has_heartbeat_timeout()) {
    options.heartbeat_timeout = std::chrono::duration_cast<std::chrono::milliseconds>(
        std::chrono::duration<double>(prepared.job.heartbeat_timeout()));
  }
  return options;
}

}  // namespace

void run_rank(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators) {
  ControlOptions options = control_options(prepared, setup);
  const int rank = options.rank;
  if (VLOG_IS_ON(3)) {
    for (const std::string& line : explain_rank(prepared.plan, rank)) {
      VLOG(3) << "[rank " << rank << "] " << line;
    }
  }
  const Hardware hardware = survey_hardware(prepared.job, rank);
  Doorbell doorbell;
  options.wake = [&doorbell] { doorbell.ring(); };
  std::optional<Reporter> reporter;
  if (rank == 0) {
    reporter.emplace(prepared, setup.options.out, setup.options.overwrite, setup.quiet);
    options.on_result = [&reporter](const std::string& result) { reporter->take_result(result); };
  }
  const std::unique_ptr<Control> control = join_job(std::move(options));
  // Outside the try, so that peers hear why this rank failed before its links close.
  std::optional<Engine> engine;
  try {
    if (reporter) reporter->start();
    engine.emplace(prepared, setup, operators, hardware, *control, doorbell);
    if (reporter) reporter->note(engine->describe_devices());
    run_steps(prepared, *engine, *control, reporter ? &*reporter : nullptr);
    if (setup.after_last_step) setup.after_last_step(engine->state().parameters);
    if (prepared.plan.has_optimizer()) send_weights(*control, engine->state());
    control->finish([&reporter] { reporter->finish(); });
  } catch (const InputError& error) {
    control->fail(error.what());
    throw;
  } catch (const std::exception& error) {
    control->fail(error.what());
    control->check();
    throw;
  }
}

}  // namespace sortie
