// The life of a rank: it meets the others, connects, loads, runs, saves and leaves. What it runs
// and when it saves is up to a driver.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "carrier/control/meeting.h"
#include "carrier/session/engine.h"
#include "carrier/session/setup.h"

namespace sortie {

// From the meeting to the end. In between, the ranks may connect an Engine for any number of Plans.
class Session {
 public:
  // Returns once all ranks have met. Throws like join_job().
  explicit Session(ControlOptions options);

  int rank() const { return meeting_->rank(); }
  Control& control() { return *control_; }
  Meeting& meeting() { return *meeting_; }
  Doorbell& doorbell() { return doorbell_; }

  // Whatever `work` throws fails the job, and comes out as the job's first failure: an InputError,
  // or a RunError that names the rank (a PeerFailure if that is another).
  void run(const std::function<void()>& work);

  // Returns once all ranks have come here, and rank 0 has then called `conclude`.
  void leave(const std::function<void()>& conclude = nullptr) { control_->finish(conclude); }

 private:
  Doorbell doorbell_;
  std::unique_ptr<Control> control_;
  std::optional<Meeting> meeting_;
};

// The session of a job, which has one Plan. Its arguments must outlive it.
class JobSession : public Session {
 public:
  // On rank 0, `on_result` gets what all ranks send it, on a thread of its own.
  JobSession(const PreparedJob& prepared, const CarrierSetup& setup,
             std::function<void(const std::string&)> on_result);

  // The engine outlasts run(), so that peers hear why this rank failed before its links close.
  Engine& connect(const Operators& operators);

 private:
  struct Arrival;
  JobSession(const PreparedJob& prepared, const CarrierSetup& setup, Arrival arrival);

  const PreparedJob& prepared_;
  const CarrierSetup& setup_;
  Hardware hardware_;
  std::optional<Engine> engine_;
};

}  // namespace sortie
