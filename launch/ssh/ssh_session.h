#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>
#include <vector>

#include "carrier/control/socket.h"
#include "launch/ssh/host_line.h"

namespace sortie {

// This program, as another host needs it.
struct ProgramFiles {
  std::string path;
  std::string checksum;
  std::vector<std::string> libraries;  // but not the C library's own

  static ProgramFiles of_this_process();
};

// An ssh process, with a shell at its far end that will run the agent in a private folder, and
// remove that folder afterwards. It ends with this object, or with the thread that made it.
class SshSession {
 public:
  SshSession(const std::string& host, std::chrono::milliseconds patience);
  SshSession(const SshSession&) = delete;
  SshSession& operator=(const SshSession&) = delete;
  ~SshSession();

  // Copies what the host lacks of the program, and returns once the agent has greeted. Returns
  // whether it had to copy any. Throws LineLost.
  bool start_agent(const ProgramFiles& program);

  HostLine& line() { return line_; }

 private:
  struct Ends {
    Socket ours;
    Socket theirs;
  };
  static Ends make_ends();
  bool offer(const std::string& kind, const std::string& path, const std::string& checksum);
  std::string await_word();

  Ends ends_;
  HostLine line_;
  pid_t pid_ = 0;
};

}  // namespace sortie
