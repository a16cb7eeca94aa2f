#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/device.h"
#include "sortie/timings.pb.h"

namespace sortie {

int64_t steady_nanoseconds();

// The moments of one step at which a device turned to something else. It has a fixed size.
class MarkLog {
 public:
  struct Label {
    timing::TimedStep::Kind kind = timing::TimedStep::IDLE;
    int id = 0;
    int index = 0;
    int task = -1;

    bool operator==(const Label&) const = default;
  };

  MarkLog(Device& device, size_t room);

  bool times_the_host() const { return stopwatch_ == nullptr; }
  size_t size() const { return marks_.size(); }
  const Label& label(size_t mark) const { return marks_[mark].label; }

  void restart();
  // Marks nothing if that is what the device is doing already.
  void turn_to(const Label& label);
  void take_back() { marks_.pop_back(); }
  void stop() { add({}); }

  // Adds the marks to `step`, in the host's time. False while the device has yet to pass the last.
  bool read(timing::TimedStep& step) const;

 private:
  struct Mark {
    Label label;
    int64_t enqueued = 0;
  };
  void add(const Label& label);

  size_t room_;
  std::unique_ptr<Stopwatch> stopwatch_;
  std::vector<Mark> marks_;
  bool overflowed_ = false;
};

}  // namespace sortie
