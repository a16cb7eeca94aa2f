// Linked with the executor's tests and the emulator. Their jobs then choose GPUs, and any report
// of the emulator fails the test that caused it.
#include <gtest/gtest.h>

#include "tests/emulator/emulator.h"

namespace sortie {
namespace {

class EmulatedGpus final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    emulator::Settings settings = emulator::settings_from_environment();
    settings.seed += tests_++;
    emulator::reset(settings);
  }

  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    for (const std::string& report : emulator::take_reports()) {
      ADD_FAILURE() << "with the emulator's seed " << emulator::settings().seed << ": " << report;
    }
  }

  int tests_ = 0;
};

[[maybe_unused]] const bool kListening = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new EmulatedGpus);
  return true;
}();

}  // namespace
}  // namespace sortie
