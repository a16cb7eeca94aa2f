#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "carrier/control/control.h"
#include "runtime/comm/doorbell.h"

namespace sortie {

namespace plan {
class Graph;
class Instruction;
class Plan;
}  // namespace plan

// Where a rank's issuing thread is within a round. An operator may never return, so the control
// thread can read which one runs. A wait is described by the issuing thread itself, when asked.
class Whereabouts final : private Witness {
 public:
  Whereabouts(const plan::Plan& plan, Control& control, Doorbell& doorbell)
      : plan_(plan), control_(control), doorbell_(doorbell) {}

  // Lasts as long as a round.
  class Watch {
   public:
    Watch(Whereabouts& whereabouts, int graph, int64_t step);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch() { control_.set_witness(nullptr); }

   private:
    Control& control_;
  };

  // Another instruction than the last is progress. The same one may only be trying again.
  void enter(const plan::Instruction& instruction) {
    running_.store(&instruction, std::memory_order_relaxed);
    if (last_ != &instruction) control_.note_progress();
    last_ = &instruction;
  }
  void leave() { running_.store(nullptr, std::memory_order_relaxed); }

  bool is_asked() const { return asked_.load(std::memory_order_relaxed); }
  void answer(const std::string& wait);

 private:
  std::optional<Activity> testify() override;
  std::string describe(const plan::Instruction& instruction) const;

  const plan::Plan& plan_;
  Control& control_;
  Doorbell& doorbell_;
  const plan::Graph* graph_ = nullptr;
  int64_t step_ = 0;
  const plan::Instruction* last_ = nullptr;
  std::atomic<const plan::Instruction*> running_ = nullptr;
  std::atomic<bool> asked_ = false;
  std::mutex mutex_;  // guards answer_, and changes of asked_
  std::optional<Activity> answer_;
};

}  // namespace sortie
