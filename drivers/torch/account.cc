#include "drivers/torch/account.h"

#include <utility>

#include "proto/views.h"
#include "sortie/errors.h"
#include "sortie/messages.pb.h"

namespace sortie {
namespace {

// People count rows in samples, whatever a token is cut into.
PreparedJob as_shown(const PreparedJob& prepared) {
  PreparedJob shown{.job = prepared.job, .plan = prepared.plan};
  plan::Plan& plan = shown.plan;
  plan.set_max_rows(
      divide_up(divide_up(plan.batch_size(), replicas_of(plan)), plan.micro_batches()));
  return shown;
}

}  // namespace

ChainAccount::ChainAccount(const PreparedJob& prepared, const std::string& folder, bool overwrite,
                           int64_t steps_done)
    : shown_(as_shown(prepared)),
      folder_(folder, overwrite),
      times_(shown_, folder_.path(), folder) {
  folder_.begin(job_to_text(shown_.job), steps_done);
}

void ChainAccount::step_ended(StepMetrics metrics) {
  const auto end = std::chrono::steady_clock::now();
  metrics.step_ms =
      std::chrono::duration<double, std::milli>(end - std::exchange(previous_end_, end)).count();
  format_metrics(metrics, line_);
  folder_.append_metrics(line_);
}

void ChainAccount::take_result(const std::string& result) {
  wire::Result piece;
  if (!piece.ParseFromString(result)) throw RunError("a rank's timings cannot be read.");
  if (piece.has_timed_steps()) times_.take(piece.timed_steps());
}

std::string ChainAccount::finish() {
  std::string summary = times_.finish();
  folder_.conclude();
  return summary;
}

}  // namespace sortie
