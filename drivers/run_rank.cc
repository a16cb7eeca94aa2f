#include "drivers/run_rank.h"

#include <glog/logging.h>

#include "carrier/output/weight_collection.h"
#include "carrier/session/check_run.h"
#include "drivers/generate/job_prompts.h"
#include "drivers/server/server.h"
#include "drivers/train/steps.h"
#include "graph/print/print.h"

namespace sortie {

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
