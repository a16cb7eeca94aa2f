#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "sortie/errors.h"
#include "sortie/hosts.pb.h"

namespace sortie {

// How long either end waits on the line before it looks after its other duties.
inline constexpr std::chrono::milliseconds kLinePoll{20};

// The text completes "the connection ...".
class LineLost : public RunError {
 public:
  using RunError::RunError;
};

// One end of the connection between a launcher and its agent. Calls block, and throw LineLost when
// the other end is gone or silent. One thread may read, and any may write.
class HostLine {
 public:
  // The descriptors must outlive it.
  HostLine(int input, int output, std::chrono::milliseconds patience);
  ~HostLine();

  // For the shell that starts the agent.
  std::string read_line();
  void write(std::string_view bytes);

  // From now on, this end sends heartbeats, and expects some within `patience`.
  void keep_alive(std::chrono::milliseconds patience);
  void send(const wire::HostFrame& frame);
  wire::HostFrame receive();

  // Ends the calls that are under way, and all later ones.
  void cut() { cut_ = true; }

 private:
  void await(int descriptor, short events, std::chrono::milliseconds patience) const;
  std::string read(size_t count);

  int input_;
  int output_;
  std::chrono::milliseconds patience_;
  std::atomic<bool> cut_ = false;
  std::mutex sending_;
  std::thread heartbeats_;
};

}  // namespace sortie
