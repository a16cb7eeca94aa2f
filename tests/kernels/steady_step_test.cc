// Here because this binary counts allocations. On the CPU, as the emulated GPU works on the heap.
#include <gtest/gtest.h>

#include "tests/kernels/allocations.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

using SteadyStep = JobTest;

TEST_F(SteadyStep, AllocatesNoTensorMemory) {
  constexpr size_t kSmallestTensorBytes = 64 * 256 * sizeof(float);
  const Job wide = job(R"(program {
      input { name: 'x' shape: [-1, 256] }
      param { name: 'up' shape: [512, 256] split: 0 } param { name: 'down' shape: [256, 512] split: 1 }
      task { op { type: 'linear' inputs: ['x', 'up'] outputs: 'h' } op { type: 'probe' inputs: 'x' } }
      task { op { type: 'linear' inputs: ['h', 'down'] outputs: 'y' }
             op { type: 'mse' inputs: ['y', 'x'] outputs: 'loss' } } loss: 'loss' }
      data { batch_size: 256 shuffle: true } optimizer { name: 'adamw' } steps: 8
      device: 'cpu')",
                       {{"x", noise({512, 256}, 1)}});
  for (const char* transport : {"auto", "tcp"}) {
    size_t largest = 0;
    int probes = 0;
    const Operator probe{"probe", [](auto, auto&) { return std::vector<TensorType>{}; },
                         [&](KernelCall& call) {
                           if (call.first_row % 256 != 0) return;
                           const size_t since_last_step = take_largest_allocation();
                           if (call.step > 2) largest = std::max(largest, since_last_step);
                           ++probes;
                         }};
    run_job(laid_out(wide, {.dp = 2, .pp = 2, .mp = 2, .micro_batches = 2, .transport = transport}),
            {probe});
    EXPECT_EQ(probes, 8);
    EXPECT_LT(largest, kSmallestTensorBytes / 4) << transport;
  }
}

}  // namespace
}  // namespace sortie
