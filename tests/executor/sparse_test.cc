// `sparse` changes the cost, never the result.
#include "proto/sparse.h"

#include <gmock/gmock.h>

#include <cmath>

#include "graph/builder.h"
#include "graph/print/print.h"
#include "graph/verifier/verifier.h"
#include "tests/executor/tables.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kDecayingSgd = R"(name: 'sgd' lr: 0.5 weight_decay: 0.1 clip_norm: 0.6
    warmup_steps: 2 decay: 'cosine' group { match: 'table' lr_scale: 2 weight_decay: 0.2 })";
constexpr const char* kAdagrad = "name: 'adagrad' lr: 0.1 eps: 0.001 clip_norm: 0.6";
constexpr const char* kLazyAdamW = "name: 'lazy_adamw' lr: 0.05 eps: 0.001 weight_decay: 0.3";

std::vector<Layout> layouts() {
  return {{},
          {.dp = 3, .micro_batches = 2},
          {.dp = 2, .transport = "tcp"},
          {.dp = 2, .pp = 2, .micro_batches = 3, .schedule = "zb-h1"},
          {.pp = 2, .micro_batches = 2, .sharding = 2}};
}

class Sparse : public TableTest {
 protected:
  static void expect_by_rows(const Job& job, const Outcome& wanted) {
    ASSERT_TRUE(build_plan(job).params(0).by_rows());
    const Outcome got = run_job(job);
    EXPECT_TRUE(matches(got, wanted));
    for (size_t rank = job.mesh().mp(); rank < got.shards.size(); ++rank) {
      if (!got.shards[rank].contains("table")) continue;
      EXPECT_EQ(got.shards[rank].at("table"), got.shards[rank % job.mesh().mp()].at("table"));
    }
  }

  // The last task's input gradient then passes through the table itself.
  Job tied(const std::string& optimizer) {
    Job job = words(optimizer);
    Task& last = *job.mutable_program()->mutable_task(1);
    last.MergeFrom(parse_job(R"(program { task {
        op { type: 'linear' inputs: ['sum', 'table'] outputs: 'scores' }
        op { type: 'cross_entropy' inputs: ['scores', 'a'] outputs: 'echo' } } })")
                       .job.program()
                       .task(0));
    job.mutable_program()->add_loss("echo");
    return job;
  }
};

TEST_F(Sparse, RowsGiveTheDenseResultAndEqualCopiesOnEveryMesh) {
  for (const char* optimizer : {kDecayingSgd, kAdagrad}) {
    const Job job = words(optimizer);
    const Outcome wanted = run_job(dense(job));
    for (const Layout& layout : layouts()) {
      SCOPED_TRACE(testing::Message() << optimizer << ", " << layout);
      expect_by_rows(laid_out(job, layout), wanted);
    }
  }
}

TEST_F(Sparse, ATableMayBeSplitOnEitherAxisOrRecomputed) {
  for (const char* optimizer : {kDecayingSgd, kLazyAdamW}) {
    const Outcome wanted = run_job(words(optimizer));
    // The last of these leaves a rank without rows.
    for (const char* split : {"", "split: 0", "split: 1", "split: 0 split_unit: 70"}) {
      SCOPED_TRACE(testing::Message() << optimizer << ", " << split);
      Job job = laid_out(words(optimizer, split), {.dp = 2, .mp = 2, .micro_batches = 2});
      job.set_recompute(true);
      expect_by_rows(job, wanted);
    }
  }
}

TEST_F(Sparse, ADecayThatWipesRowsOutOrTurnsThemOverMatchesToo) {
  for (const char* optimizer :
       {"name: 'sgd' lr: 0.5 weight_decay: 2", "name: 'sgd' lr: 0.5 weight_decay: 3"}) {
    expect_by_rows(laid_out(words(optimizer), {}), run_job(dense(words(optimizer))));
  }
}

TEST_F(Sparse, ValidationChangesNoBitOfTraining) {
  Job job = laid_out(words(kDecayingSgd), {.dp = 2});
  const Outcome validated = run_job(job);
  job.clear_validation();
  EXPECT_TRUE(run_job(job).tensors == validated.tensors);
}

TEST_F(Sparse, WhatCannotBeLazyAndExactIsDenseAndSaysWhy) {
  const std::vector<std::pair<Job, std::string>> cases{
      {words("name: 'adamw'"), "lazy_adamw"},
      {words("name: 'sgd' momentum: 0.9"), "momentum"},
      {words("name: 'adagrad' weight_decay: 0.1"), "weight_decay: 0"},
      {tied(kAdagrad), "task \"last\" reads it"},
      {laid_out(words(kAdagrad, "split: 0 split_groups: 2"), {.mp = 2}), "gathers all of it"}};
  for (const auto& [job, cause] : cases) {
    EXPECT_THAT(sparse_warnings(build_plan(job)),
                ElementsAre(AllOf(HasSubstr("\"table\" is updated densely"), HasSubstr(cause))));
    EXPECT_TRUE(run_job(job).tensors == run_job(dense(job)).tensors) << cause;
  }
  for (const char* quiet :
       {"name: 'adagrad' weight_decay: 0.1 group { match: 'table' weight_decay: 0 }",
        "name: 'adamw' group { match: 'table' frozen: true }"}) {
    EXPECT_THAT(sparse_warnings(build_plan(words(quiet))), IsEmpty()) << quiet;
  }
}

TEST_F(Sparse, LazyAdamWIsAdamWOnDenseParametersAndRefusesATableThatCannotGoByRows) {
  Job job = dense(words(kLazyAdamW));
  const Outcome lazy = run_job(job);
  job.mutable_optimizer()->set_name("adamw");
  EXPECT_TRUE(run_job(job).tensors == lazy.tensors);
  EXPECT_TRUE(throws_with<InputError>([&] { build_plan(tied(kLazyAdamW)); },
                                      {"lazy_adamw", "\"table\"", "task \"last\""}));
}

TEST_F(Sparse, LazyAdamWMovesARowOnlyInStepsThatGiveItAGradient) {
  const Outcome outcome = run_job(job(R"(program {
      input { name: 'id' dtype: I64 shape: -1 }
      param { name: 'table' shape: [3, 1] sparse: true init { constant: 1 } }
      task { op { type: 'embedding' inputs: ['id', 'table'] outputs: 'e' }
             op { type: 'mean' inputs: 'e' outputs: 'loss' } } loss: 'loss' }
      data { batch_size: 1 }
      optimizer { name: 'lazy_adamw' lr: 0.1 weight_decay: 1 beta1: 0.5 beta2: 0.75 })",
                                      {{"id", integers({3}, {0, 1, 0})}}));
  // After n gradients of 1, each moment is 1 - beta^n. Its correction goes by the job's step.
  const auto move = [](int n, int step) {
    return 0.1 * (1 - std::pow(0.5, n)) / (1 - std::pow(0.5, step)) /
           std::sqrt((1 - std::pow(0.75, n)) / (1 - std::pow(0.75, step)));
  };
  const std::vector<float> table = outcome.floats("table");
  EXPECT_NEAR(table[0], (0.9 - move(1, 1)) * 0.81 - move(2, 3), 1e-6);
  EXPECT_NEAR(table[1], (0.81 - move(1, 2)) * 0.9, 1e-6);
  EXPECT_NEAR(table[2], 0.729, 1e-6);
}

TEST_F(Sparse, NoGradientOrCollectiveGrowsWithTheTable) {
  const auto sizes = [&](int64_t rows) {
    Job job = laid_out(words(kDecayingSgd), {.dp = 2});
    job.mutable_program()->mutable_param(0)->set_shape(0, rows);
    const plan::Plan plan = build_plan(job);
    EXPECT_GE(planned_bytes(plan, 0).weights, rows * 6 * 4);
    std::vector<int64_t> bytes{planned_bytes(plan, 0).gradients, gpu_bytes(plan, 0).total()};
    for (const plan::Ring& ring : plan.rings()) bytes.push_back(ring.bytes());
    return bytes;
  };
  EXPECT_EQ(sizes(1'000), sizes(1'000'000'000));
}

TEST_F(Sparse, ABadIdAndANanAreTracedToTheirCause) {
  Job job = laid_out(words(kAdagrad), {.dp = 2});
  job.mutable_program()->mutable_param(0)->mutable_init()->set_constant(3e38);
  EXPECT_TRUE(throws_with<RunError>([&] { run_job(job); }, {"step 1", "\"sum\""}));
  job = words(kAdagrad);
  job.mutable_program()->mutable_param(0)->set_shape(0, 9);
  EXPECT_TRUE(throws_with<RunError>([&] { run_job(job); }, {"row ", "numbered 0 to 8"}));
}

TEST_F(Sparse, TheVerifierRefusesAPlanThatLosesRows) {
  const plan::Plan sound = build_plan(laid_out(words(kAdagrad), {.dp = 2}));
  const auto spoil = [&](const std::function<void(plan::Instruction&)>& change) {
    plan::Plan plan = sound;
    for (plan::Node& node : *plan.mutable_graphs(0)->mutable_nodes()) {
      std::ranges::for_each(*node.mutable_instructions(), change);
    }
    verify_plan(plan);
  };
  const auto drop_exchange = [](plan::Instruction& instruction) {
    if (instruction.kind() != plan::Instruction::EXCHANGE_ROWS) return;
    instruction.set_kind(plan::Instruction::LEARNING_RATE);
    instruction.clear_ring();
  };
  EXPECT_TRUE(throws_with<PlanError>([&] { spoil(drop_exchange); }, {"does not exchange"}));
  EXPECT_TRUE(
      throws_with<PlanError>([&] { spoil(&plan::Instruction::clear_by_rows); }, {"a whole table"}));
}

}  // namespace
}  // namespace sortie
