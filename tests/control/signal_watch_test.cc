#include "launch/signal_watch.h"

#include <gtest/gtest.h>

#include <chrono>
#include <csignal>

namespace sortie {
namespace {

using namespace std::chrono_literals;
using Clock = SignalWatch::Clock;

constexpr int kNoDescriptor = -1;

// A launcher that slept through its last rank's end would never wake.
TEST(SignalWatch, AChildsEndWakesTheNextWaitEvenIfAQueryCameBetween) {
  SignalWatch signals;
  ASSERT_EQ(std::raise(SIGCHLD), 0);
  EXPECT_FALSE(signals.stop_requested());
  const Clock::time_point hang = Clock::now() + 60s;
  signals.wait(kNoDescriptor, hang);
  EXPECT_LT(Clock::now(), hang);

  // It wakes only that one.
  const Clock::time_point soon = Clock::now() + 10ms;
  signals.wait(kNoDescriptor, soon);
  EXPECT_GE(Clock::now(), soon);
}

}  // namespace
}  // namespace sortie
