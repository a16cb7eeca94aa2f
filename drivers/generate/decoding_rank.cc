#include "drivers/generate/decoding_rank.h"

#include <optional>

namespace sortie {

void run_decoding_rank(const PreparedJob& prepared, const CarrierSetup& setup,
                       const DecodingWork& work) {
  ControlOptions options = control_options(prepared, setup);
  const Hardware hardware = survey_hardware(prepared.job, options.rank);
  const Operators none;
  Doorbell doorbell;
  options.wake = [&doorbell] { doorbell.ring(); };
  options.on_result = work.on_result;
  const std::unique_ptr<Control> control = join_job(std::move(options));
  // Outside the try, so that peers hear why this rank failed before its links close.
  std::optional<Engine> engine;
  try {
    engine.emplace(prepared, setup, none, hardware, *control, doorbell);
    work.work(*engine, *control);
    control->finish(work.conclude);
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
