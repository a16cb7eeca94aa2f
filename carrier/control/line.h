#pragma once

#include <functional>
#include <memory>
#include <string>

#include "carrier/control/channel.h"
#include "carrier/control/control.h"

namespace sortie {

// A rank's line to the hub, which holds all that the ranks share. Rank 0's line is the hub itself.
// Once made, a line belongs to the control thread, and no call blocks.
class Line {
 public:
  // Gets the hub's frames for this rank, during send() and serve().
  using Receiver = std::function<void(wire::ControlFrame)>;

  virtual ~Line() = default;

  virtual void send(wire::ControlFrame frame) = 0;

  // Returns how soon serve() is due even if no socket is ready.
  virtual AwakeTime watch(Poller& poller) const = 0;
  virtual void serve(const Poller& poller, AwakeTime now) = 0;

  // Whether, for a short while, closing now could keep the job's outcome from another rank.
  virtual bool has_last_words() const = 0;

  virtual std::string local_address() const = 0;
};

// `options` must outlive the line. Both throw as join_job() does.
std::unique_ptr<Line> open_hub(const ControlOptions& options, Line::Receiver receiver);
std::unique_ptr<Line> call_hub(const ControlOptions& options, Line::Receiver receiver);

// What both ends of a line need.

inline constexpr const char* kStoppedEarly = "stopped before the first step.";

wire::ControlFrame signal_frame(wire::ControlFrame::Signal signal);
wire::ControlFrame verdict_frame(wire::Verdict::Kind kind, int rank, const std::string& text);
wire::ControlFrame died(int rank);
wire::ControlFrame frozen(int rank, std::chrono::milliseconds silence);

std::string format_seconds(std::chrono::milliseconds duration);  // "10 s", "0.25 s"

}  // namespace sortie
