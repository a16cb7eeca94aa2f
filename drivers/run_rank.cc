#include "drivers/run_rank.h"

#include <fmt/core.h>

#include "carrier/job/memory_budget.h"
#include "drivers/generate/job_prompts.h"
#include "drivers/server/server.h"
#include "drivers/train/finished_run.h"
#include "drivers/train/steps.h"
#include "proto/views.h"

namespace sortie {

PreparedJob prepare_run(JobSource source, const CarrierOptions& options,
                        const Operators& operators) {
  const bool resumes = options.resume && !options.out.empty();
  return prepare_job(std::move(source), operators,
                     resumes ? saved_parameters(options.out) : std::vector<std::string>());
}

void check_streamable(const PreparedJob& prepared) {
  if (prepared.plan.has_optimizer()) return;
  throw InputError(
      "only trained weights can go to a stream, and the job has no optimizer. Its outputs need a "
      "folder: name one with --out.");
}

void check_run(const PreparedJob& prepared, const CarrierOptions& options,
               const Operators& operators) {
  if (options.rank < 0 || options.rank >= ranks_of(prepared.plan)) {
    throw InputError(fmt::format("there is no rank {}: the {} has ranks 0 to {}.", options.rank,
                                 prepared.plan.tables().servers() > 0 ? "job" : "mesh",
                                 ranks_of(prepared.plan) - 1));
  }
  if (options.weights_out != nullptr) check_streamable(prepared);
  if (options.rank == 0 && !prepared.job.has_generation()) check_result(prepared);
  check_stated_memory(prepared, operators);
}

void run_rank(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators) {
  check_run(prepared, setup.options, operators);
  if (prepared.job.has_generation()) return answer_prompts(prepared, setup);
  run_stepwise(prepared, setup, operators,
               is_server(prepared.plan, setup.options.rank) ? serve_tables : run_steps);
}

}  // namespace sortie
