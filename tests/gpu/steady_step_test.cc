#include <gtest/gtest.h>

#include <mutex>

#include "tests/emulator/emulator.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

// Over all ranks, from start-up to the end of the last step.
emulator::Counters count_calls(int steps) {
  emulator::reset();
  Job job = laid_out(case_job("gpt2"), {.dp = 2, .pp = 3, .micro_batches = 2});
  job.set_device("cuda");
  job.add_cpu_stages(1);
  job.set_steps(steps);
  std::mutex mutex;
  emulator::Counters all;
  run_job(job, {}, [&](CarrierSetup& setup) {
    setup.after_last_step = [&](const Inventory&) {
      const emulator::Counters own = emulator::counters();
      const std::scoped_lock lock(mutex);
      all.allocations += own.allocations;
      all.synchronizations += own.synchronizations;
      all.launches += own.launches;
    };
  });
  EXPECT_EQ(emulator::take_reports(), std::vector<std::string>());
  return all;
}

TEST(GpuStep, NeitherAllocatesNorMakesACallThatBlocks) {
  const emulator::Counters one = count_calls(1);
  const emulator::Counters four = count_calls(4);
  EXPECT_GT(four.launches, 2 * one.launches);
  EXPECT_EQ(four.allocations, one.allocations);
  EXPECT_EQ(four.synchronizations, one.synchronizations);
}

}  // namespace
}  // namespace sortie
