#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

namespace sortie {

// Wakes a rank's issuing thread. It lives in shared memory, so that the rank's other threads and
// the other ranks of its host can all ring it.
class Doorbell {
 public:
  Doorbell();
  // Another rank's bell on this host, to ring.
  explicit Doorbell(const std::string& address);
  ~Doorbell();

  std::string address() const;

  // Call after publishing work. Makes no system call while the owner is awake.
  void ring();

  // Returns once `poll` returns true, the bell rings or `timeout` passes. Calls `poll` in a spin
  // for `spin`, and once more after announcing the sleep, so that no ring is lost.
  void wait(const std::function<bool()>& poll, std::chrono::microseconds spin,
            std::chrono::microseconds timeout);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sortie
