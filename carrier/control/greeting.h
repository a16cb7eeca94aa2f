// How both ends of a new connection prove that they know the job's secret, without sending it:
//
//   caller -> gate   a fixed word, and a nonce
//   gate -> caller   another fixed word, and a nonce
//   caller -> gate   HMAC-SHA256(secret, "caller" + both nonces)
//   gate -> caller   HMAC-SHA256(secret, "gate" + both nonces), or zeros to refuse
//
// The gate proves itself last, so a stranger gets nothing from it to test guesses against. What
// follows the greeting is not encrypted.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "carrier/control/socket.h"

namespace sortie {

// A secret for one job.
std::string fresh_token();

// The caller's side. Throws InputError if the other end has another secret or is not a gate, and
// RunError if it closes the connection or stays silent.
void greet(const Socket& socket, const std::string& secret, Deadline deadline);

// Connects to a gate that is listening already, and greets it. Calls again if a crowd of strangers
// has pushed this caller out. Throws as greet() does.
Socket call_gate(const Endpoint& endpoint, const std::string& secret, Deadline deadline);

// A listener that lets through only the callers that know the secret. It never blocks.
class Gate {
 public:
  Gate(Socket listener, std::string secret);

  void watch(Poller& poller) const;
  // The connections whose greeting ended well in this round. Call a few times a second at least.
  std::vector<Socket> admit(const Poller& poller);

 private:
  struct Caller {
    Socket socket;
    Deadline arrived;
    std::string heard;
    std::string nonces;  // empty until the caller has sent its own
  };
  enum class Outcome { kPending, kAdmitted, kDropped };

  bool has_room() const;
  void accept_callers();
  Outcome hear(Caller& caller) const;

  Socket listener_;
  std::string secret_;
  std::deque<Caller> callers_;  // oldest first
  Deadline paused_until_;
};

}  // namespace sortie
