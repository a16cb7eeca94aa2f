#include "carrier/control/line.h"

#include <fmt/core.h>

#include <utility>

#include "carrier/control/master.h"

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
