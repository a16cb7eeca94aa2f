// What short runs cannot reach: long rests, and a history that fills up.
#include "runtime/tables/table_shard.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/random.h"
#include "sortie/plan.pb.h"

namespace sortie {
namespace {

TEST(RowGradients, SumEachRowAndForgetAllWhenCleared) {
  constexpr int64_t kMost = 63;  // as full as its hash table gets
  RowGradients gradients(kMost, 1);
  for (uint64_t round = 0; round < 50; ++round) {
    std::map<int64_t, float> wanted;
    for (uint64_t i = 0; std::ssize(wanted) < kMost; ++i) {
      const auto row = static_cast<int64_t>(random_bits(round, i) % 100) << 32;
      const auto value = static_cast<float>(i);
      gradients.add(row, &value);
      wanted[row] += value;
    }
    ASSERT_EQ(gradients.size(), kMost);
    for (const auto& [row, sum] : wanted) ASSERT_EQ(*gradients.find(row), sum);
    gradients.clear();
    for (const auto& entry : wanted) ASSERT_EQ(gradients.find(entry.first), nullptr);
  }
}

TEST(TableShard, RowsThatRestForLongStayWithAnExactDenseUpdate) {
  constexpr std::array<int64_t, 4> kPeriods{7, 1'000, 66'000, 1'000'000};  // by row
  constexpr double kDecay = 1e-5;
  for (const double average_decay : {0.5, 0.9999}) {
    Optimizer optimizer;
    optimizer.set_name("sgd");
    optimizer.mutable_average()->set_decay(average_decay);
    plan::Param param;
    param.set_lr_scale(1);
    param.set_weight_decay(kDecay);
    TableShard shard(optimizer, param, kPeriods.size(), 1);
    std::fill_n(shard.weights(), kPeriods.size(), 1.0F);
    std::array<double, 4> weights{1, 1, 1, 1};
    std::array<double, 4> averages{};
    RowGradients gradients(kPeriods.size(), 1);
    for (int64_t step = 1; step <= 70'000; ++step) {
      const double lr = 1 + static_cast<double>(step % 3);
      for (int row = 0; row < std::ssize(kPeriods); ++row) {
        const float gradient = step % kPeriods[row] != 0 ? 0 : step % 2 == 0 ? 0.01F : -0.01F;
        if (gradient != 0) gradients.add(row, &gradient);
        weights[row] -= lr * (gradient + kDecay * weights[row]);
        averages[row] += (step == 1 ? 1 : 1 - average_decay) * (weights[row] - averages[row]);
      }
      shard.update(gradients, {step, lr});
      gradients.clear();
      if (step % 10'000 != 0) continue;
      std::array<float, 4> live{};
      std::array<float, 4> averaged{};
      shard.read_elements({0, 4}, TableShard::Version::kLive, live.data());
      shard.read_elements({0, 4}, TableShard::Version::kAveraged, averaged.data());
      for (size_t row = 0; row < kPeriods.size(); ++row) {
        ASSERT_NEAR(live[row], weights[row], 2e-5) << "step " << step << ", row " << row;
        ASSERT_NEAR(averaged[row], averages[row], 2e-5) << "step " << step << ", row " << row;
      }
    }
  }
}

}  // namespace
}  // namespace sortie
