#pragma once

namespace sortie {

namespace plan {
class Instruction;
}

// Hears what a rank's issuing thread is about to enqueue. Work that must wait is announced again at
// each attempt.
class WorkObserver {
 public:
  virtual ~WorkObserver() = default;

  // Its firing's inputs have arrived.
  virtual void before_instruction(const plan::Instruction& instruction) = 0;
  // Around compute's wait for a ring's collectives.
  virtual void before_ring_wait() = 0;
  virtual void after_ring_wait() = 0;
};

}  // namespace sortie
