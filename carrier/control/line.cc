#include "carrier/control/line.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "base/text.h"
#include "carrier/control/greeting.h"

namespace sortie {
namespace {

using namespace std::chrono_literals;
using wire::ControlFrame;

// The line of every rank but 0.
class RemoteLine final : public Line {
 public:
  RemoteLine(Socket socket, std::chrono::milliseconds heartbeat_timeout, Receiver receiver)
      : address_(socket.local_endpoint().host),
        channel_(std::move(socket), {}),
        heartbeat_timeout_(heartbeat_timeout),
        receiver_(std::move(receiver)) {}

  void send(ControlFrame frame) override { channel_.send(frame); }

  AwakeTime watch(Poller& poller) const override {
    channel_.watch(poller);
    return AwakeTime::max();
  }

  void serve(const Poller& poller, AwakeTime now) override {
    if (!channel_.is_open()) return;
    for (ControlFrame& frame : channel_.exchange(poller, now)) {
      if (frame.has_verdict() || frame.signal() == ControlFrame::RELEASED) {
        return end_with(std::move(frame));
      }
      receiver_(std::move(frame));
    }
    if (!channel_.is_open()) return end_with(died(0));
    if (channel_.silence(now) > heartbeat_timeout_) {
      // Should rank 0 wake up, it learns why this rank left, and does not blame it.
      channel_.send(frozen(0, heartbeat_timeout_));
      end_with(frozen(0, heartbeat_timeout_));
    }
  }

  bool has_last_words() const override { return false; }
  std::string local_address() const override { return address_; }

 private:
  // Closing tells the hub that the outcome has arrived.
  void end_with(ControlFrame outcome) {
    channel_.close();
    receiver_(std::move(outcome));
  }

  std::string address_;
  Channel channel_;
  std::chrono::milliseconds heartbeat_timeout_;
  Receiver receiver_;
};

void check_stop(const ControlOptions& options) {
  if (options.requests != nullptr && options.requests->stop) throw Stopped(kStoppedEarly);
}

std::vector<Endpoint> look_up_master(const ControlOptions& options) {
  const Endpoint master = Endpoint::parse(options.master);
  for (const Deadline deadline = deadline_after(options.rendezvous_timeout);;) {
    try {
      return master.resolve();
    } catch (const InputError&) {
      if (!options.name_may_be_late || std::chrono::steady_clock::now() >= deadline) throw;
    }
    check_stop(options);
    std::this_thread::sleep_for(250ms);
  }
}

// Debian gives a host's own name the address 127.0.1.1, which no other host can reach.
bool only_seems_local(const ControlOptions& options, const std::vector<Endpoint>& endpoints) {
  const Endpoint master = Endpoint::parse(options.master);
  return options.spans_hosts && !master.is_loopback() && master.host != "localhost" &&
         std::ranges::all_of(endpoints, &Endpoint::is_loopback);
}

// Rank 0 may start last, so only an answer that is wrong ends the attempts early.
Socket reach_master(const ControlOptions& options, Deadline deadline) {
  constexpr auto kLongestConnect = 3s;  // leaves time for the master's other addresses
  const std::vector<Endpoint> endpoints = resolve_master(options);
  std::string reason;
  for (auto pause = 2ms;; pause = std::min(2 * pause, 100ms)) {
    for (const Endpoint& endpoint : endpoints) {
      try {
        Socket socket =
            Socket::connect(endpoint, std::min(deadline, deadline_after(kLongestConnect)));
        greet(socket, options.token, deadline);
        return socket;
      } catch (const InputError& error) {
        throw InputError(fmt::format("rank {} cannot join the master at {}: {}", options.rank,
                                     printable(options.master), error.what()));
      } catch (const RunError& error) {
        reason = error.what();
      }
    }
    if (std::chrono::steady_clock::now() >= deadline) break;
    check_stop(options);
    std::this_thread::sleep_for(pause);
  }
  throw RunError(fmt::format(
      "rank 0 is missing after {}: rank {} cannot reach it at {} ({}). Check that it started, with "
      "the same master address.",
      format_seconds(options.rendezvous_timeout), options.rank, printable(options.master), reason));
}

ControlFrame hello_frame(const ControlOptions& options, Deadline deadline) {
  ControlFrame frame;
  wire::Hello& hello = *frame.mutable_hello();
  hello.set_rank(options.rank);
  hello.set_world_size(options.world_size);
  hello.mutable_fingerprint()->insert(options.fingerprint.begin(), options.fingerprint.end());
  hello.set_patience_ms((deadline - std::chrono::steady_clock::now()) / 1ms);
  return frame;
}

}  // namespace

std::unique_ptr<Line> call_hub(const ControlOptions& options, Line::Receiver receiver) {
  const Deadline deadline = deadline_after(options.rendezvous_timeout);
  auto line = std::make_unique<RemoteLine>(reach_master(options, deadline),
                                           options.heartbeat_timeout, std::move(receiver));
  line->send(hello_frame(options, deadline));
  return line;
}

std::vector<Endpoint> resolve_master(const ControlOptions& options) {
  std::vector<Endpoint> endpoints = look_up_master(options);
  const bool local = std::ranges::all_of(endpoints, &Endpoint::is_loopback) &&
                     !only_seems_local(options, endpoints);
  if (options.token.empty() && !local) {
    throw InputError(fmt::format(
        "the master {} is not on loopback, so the job needs a secret. Set SORTIE_TOKEN to the same "
        "long random text for all ranks.",
        printable(options.master)));
  }
  return endpoints;
}

Endpoint master_binding(const ControlOptions& options) {
  Endpoint master = Endpoint::parse(options.master);
  if (only_seems_local(options, resolve_master(options))) master.host = "0.0.0.0";
  return master;
}

ControlFrame signal_frame(ControlFrame::Signal signal) {
  ControlFrame frame;
  frame.set_signal(signal);
  return frame;
}

ControlFrame verdict_frame(wire::Verdict::Kind kind, int rank, const std::string& text) {
  ControlFrame frame;
  frame.mutable_verdict()->set_kind(kind);
  frame.mutable_verdict()->set_rank(rank);
  frame.mutable_verdict()->set_text(text);
  return frame;
}

ControlFrame died(int rank) {
  return verdict_frame(wire::Verdict::LOST, rank, fmt::format("rank {} died", rank));
}

ControlFrame frozen(int rank, std::chrono::milliseconds silence) {
  return verdict_frame(wire::Verdict::LOST, rank,
                       fmt::format("rank {} is frozen or cut off: nothing heard for {}", rank,
                                   format_seconds(silence)));
}

std::string format_seconds(std::chrono::milliseconds duration) {
  return fmt::format("{:g} s", std::chrono::duration<double>(duration).count());
}

}  // namespace sortie
