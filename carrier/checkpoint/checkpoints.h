#pragma once

#include <cstdint>
#include <memory>

#include "carrier/session/carrier.h"

namespace sortie {

class Control;
struct Holder;
class Reporter;

// How far a run has come.
struct RunPosition {
  int64_t step = 0;  // the last one done
  int64_t rows = 0;  // that all steps have taken
  bool stream_ended = false;

  bool operator==(const RunPosition&) const = default;
};

// One rank's part in a run's checkpoints. All ranks make the same calls, in this order.
class Checkpoints {
 public:
  // Claims the output folder. Rank 0, which has the `reporter`, decides whether to resume. Throws
  // InputError if the run could not save, or would cost the folder a finished result.
  Checkpoints(const PreparedJob& prepared, const CarrierOptions& options, Control& control,
              Reporter* reporter);
  // Waits for a save under way, which gives up once the job has failed.
  ~Checkpoints();

  // The run to resume has finished, so only conclude() is left to call.
  bool is_finished() const;

  // Resumes if asked to, and starts the reporter.
  RunPosition begin(const Holder& rank);

  // By the step's number, so all ranks agree.
  bool is_due(const RunPosition& position) const;
  // By rank 0's clock, so the others must hear of it before any saves.
  bool is_overdue() const;
  // A job with `checkpoint.every` has planned a snapshot, and saves that in the background.
  void save(const RunPosition& position);
  // Warns as soon as a save in the background has failed.
  void poll();
  void await_save();
  // Returns once the last step is saved too, if the job asks for checkpoints.
  void run_ended(const RunPosition& position);
  // Instead of those. Returns whether there was anything to save, and a place for it.
  bool save_before_stopping(const RunPosition& position);

  // Once the run has succeeded: removes the checkpoints that --overwrite set aside.
  void conclude();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace sortie
