#pragma once

#include <chrono>
#include <deque>
#include <string>
#include <vector>

#include "carrier/control/socket.h"
#include "sortie/control.pb.h"

namespace sortie {

// How long the control thread has been running. A pause of this whole process is left out, so that
// a job that was stopped and continued does not find its ranks silent or idle.
using AwakeTime = std::chrono::steady_clock::duration;

// Frames on a greeted connection, each after its size in four bytes. No call blocks.
class Channel {
 public:
  static constexpr size_t kLargestFrame = size_t{65} << 20;

  Channel(Socket socket, AwakeTime now);

  void send(const wire::ControlFrame& frame);
  void watch(Poller& poller) const;
  // Moves what bytes it can in both directions, and returns the frames that are now whole.
  std::vector<wire::ControlFrame> exchange(const Poller& poller, AwakeTime now);

  // False once the other end has closed, or has sent something that is not a frame.
  bool is_open() const { return static_cast<bool>(socket_); }
  void close() { socket_ = {}; }

  // Any byte counts, so a long frame on a slow link is no silence.
  AwakeTime silence(AwakeTime now) const { return now - last_heard_; }

 private:
  void flush();
  void read();
  std::vector<wire::ControlFrame> take_frames();

  Socket socket_;
  std::deque<std::string> unsent_;
  size_t sent_of_first_ = 0;
  std::string received_;
  AwakeTime last_heard_;
};

}  // namespace sortie
