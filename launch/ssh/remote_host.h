#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "launch/ending.h"
#include "launch/pipe.h"
#include "launch/ssh/ssh_session.h"

namespace sortie {

// What is the same for all hosts of a launch.
struct HostsJob {
  ProgramFiles program;
  wire::HostOffer offer;
  std::chrono::milliseconds heartbeat_timeout;
  std::chrono::milliseconds rendezvous_timeout;
  bool resumes = false;
  bool quiet = false;
};

// The launcher's side of one host. A thread of its own prepares the host, and then takes in what
// the host sends. Only the thread that made it may call it.
class RemoteHost {
 public:
  struct State {
    std::optional<wire::HostNeeds> ready;  // once it has all that it needs
    bool ended = false;                    // its ranks have
    std::optional<Ending> ending;          // unless they succeeded
    bool closed = false;                   // nothing more will come
  };

  // Wakes the reader of `news` whenever its state changes. `job` and `news` must outlive it.
  RemoteHost(std::string name, int first_rank, int ranks, const HostsJob& job, const Pipe& news);
  ~RemoteHost();

  const std::string& name() const { return name_; }
  State state() const;

  void start(const std::string& master);
  void signal(int signal);

 private:
  void serve();
  void prepare();
  wire::HostFrame await(wire::HostFrame::KindCase kind);
  void send_files(const wire::HostNeeds& needs);
  void take_in();
  void print(std::string_view output) const;
  void tell(const wire::HostFrame& frame);
  void end_with(std::optional<Ending> ending);
  template <typename Change>
  void update(Change change);

  std::string name_;
  int first_rank_;
  int ranks_;
  const HostsJob& job_;
  const Pipe& news_;
  SshSession session_;
  mutable std::mutex mutex_;
  State state_;
  std::atomic<bool> aborted_ = false;
  std::thread thread_;
};

}  // namespace sortie
