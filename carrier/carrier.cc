#include "carrier/carrier.h"

#include <fmt/core.h>
#include <glog/logging.h>

#include <cstdio>

#include "carrier/check_run.h"
#include "carrier/fingerprint.h"
#include "carrier/generation/job_prompts.h"
#include "carrier/network.h"
#include "carrier/output/weight_collection.h"
#include "carrier/steps.h"
#include "carrier/tables/server.h"
#include "graph/print/print.h"

namespace sortie {
namespace {

std::chrono::milliseconds from_seconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

}  // namespace

std::chrono::milliseconds heartbeat_timeout(const Job& job) {
  return job.has_heartbeat_timeout() ? from_seconds(job.heartbeat_timeout())
                                     : ControlOptions().heartbeat_timeout;
}

std::chrono::milliseconds rendezvous_timeout(const Job& job) {
  return job.cluster().has_rendezvous_timeout() ? from_seconds(job.cluster().rendezvous_timeout())
                                                : ControlOptions().rendezvous_timeout;
}

ControlOptions control_options(const PreparedJob& prepared, const CarrierSetup& setup) {
  ControlOptions options{.rank = setup.options.rank,
                         .world_size = ranks_of(prepared.plan),
                         .master = setup.options.master,
                         .listener = setup.listener,
                         .token = setup.token,
                         .spans_hosts = setup.spans_hosts,
                         .name_may_be_late = setup.name_may_be_late,
                         .rendezvous_timeout = rendezvous_timeout(prepared.job),
                         .heartbeat_timeout = heartbeat_timeout(prepared.job),
                         .stall_timeout = stall_timeout(prepared.job),
                         .requests = setup.requests,
                         .abandon = setup.abandon};
  if (options.rank < 0 || options.rank >= options.world_size) {
    throw InputError(fmt::format("there is no rank {}: the {} has ranks 0 to {}.", options.rank,
                                 prepared.plan.tables().servers() > 0 ? "job" : "mesh",
                                 options.world_size - 1));
  }
  if (options.master.empty()) options.master = prepared.job.cluster().master();
  if (prepared.job.cluster().has_nic()) address_of_interface(prepared.job.cluster().nic());
  if (options.world_size > 1) options.fingerprint = fingerprint(prepared, !setup.same_files);
  if (!setup.launch.empty()) options.fingerprint["launcher's run id"] = setup.launch;
  // A slow source is worth waiting for if the step's end brings a checkpoint.
  if (prepared.plan.has_optimizer()) options.input_patience = options.heartbeat_timeout;
  options.on_report = [](const std::string& report) {
    std::fputs(fmt::format("sortie: {}\n", report).c_str(), stderr);
  };
  return options;
}

void run_rank(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators) {
  ControlOptions options = control_options(prepared, setup);
  const int rank = options.rank;
  check_run(prepared, setup.options, operators);
  if (VLOG_IS_ON(3)) {
    for (const std::string& line : explain_rank(prepared.plan, rank)) {
      VLOG(3) << "[rank " << rank << "] " << line;
    }
  }
  if (prepared.job.has_generation()) return answer_prompts(prepared, setup);
  const bool serves = is_server(prepared.plan, rank);
  const Hardware hardware = serves ? Hardware() : survey_hardware(prepared.job, rank);
  Doorbell doorbell;
  options.wake = [&doorbell] { doorbell.ring(); };
  std::optional<Reporter> reporter;
  if (rank == 0) {
    const CarrierOptions& given = setup.options;
    reporter.emplace(prepared, given.out,
                     may_reuse_folder(given.out, given.overwrite, given.resume), setup.quiet,
                     given.weights_out);
    options.on_result = [&reporter](const std::string& result) { reporter->take_result(result); };
  }
  const std::unique_ptr<Control> control = join_job(std::move(options));
  // Outside the try, so that peers hear why this rank failed before its links close.
  std::optional<Engine> engine;
  std::optional<Server> server;
  std::optional<Checkpoints> checkpoints;
  std::optional<std::string> stopped;
  try {
    Reporter* const own_reporter = reporter ? &*reporter : nullptr;
    checkpoints.emplace(prepared, setup.options, *control, own_reporter);
    if (checkpoints->is_finished()) {
      control->finish([&reporter] { reporter->finish_again(); });
      return checkpoints->conclude();
    }
    if (serves) {
      stopped = server.emplace(prepared, setup, *control, doorbell).run(*checkpoints);
    } else {
      engine.emplace(prepared, setup, operators, hardware, *control, doorbell);
      if (reporter) reporter->note(engine->describe_devices());
      stopped = run_steps(prepared, *engine, *control, *checkpoints, own_reporter);
      engine->finish_timing();
    }
    if (stopped) {
      control->finish([] {});
    } else {
      if (engine && setup.after_last_step) setup.after_last_step(engine->state().parameters);
      if (prepared.plan.has_optimizer()) {
        finish_with_weights(*control, prepared.plan, rank, ranks_of(prepared.plan),
                            serves ? server->weight_parts() : engine->weight_parts(), own_reporter);
      } else {
        control->finish([&reporter] { reporter->finish(); });
      }
      checkpoints->conclude();
    }
  } catch (const InputError& error) {
    control->fail(error.what());
    throw;
  } catch (const std::exception& error) {
    control->fail(error.what());
    control->check();
    throw;
  }
  if (stopped) throw Stopped(*stopped);
}

}  // namespace sortie
