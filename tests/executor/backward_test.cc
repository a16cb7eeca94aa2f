// Backward in its other forms: split into I and W, over several chunks, out of turn, recomputed,
// and early to fill a bubble.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "graph/builder.h"
#include "tests/support/checks.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

using plan::Instruction;
using plan::Node;
using testing::Each;
using testing::ElementsAre;

// The firings of a stage's tasks, as in "F0 B0 W0".
std::string passes_of(const plan::Plan& plan, int stage) {
  const std::map<Node::Role, char> letters{
      {Node::FORWARD, 'F'}, {Node::BACKWARD, 'B'}, {Node::WEIGHT, 'W'}};
  std::string text;
  for (const plan::Lane::Entry& entry : plan.graphs(0).lanes(stage).order()) {
    if (entry.kind() != plan::Lane::Entry::FIRE) continue;
    const auto letter = letters.find(plan.graphs(0).nodes(entry.id()).role());
    if (letter == letters.end()) continue;
    text += fmt::format("{}{}{}", text.empty() ? "" : " ", letter->second, entry.index());
  }
  return text;
}

std::vector<std::string> types_in(const plan::Plan& plan, Node::Role role, int stage) {
  std::vector<std::string> types;
  for (const Node& node : plan.graphs(0).nodes()) {
    if (node.role() != role || node.stage() != stage) continue;
    for (const Instruction& instruction : node.instructions()) {
      if (instruction.kind() == Instruction::DONE) continue;
      types.push_back(instruction.last_firing_only() ? "bucket"
                      : instruction.kind() == Instruction::START
                          ? Instruction::Collective_Name(instruction.collective())
                          : instruction.type());
    }
  }
  return types;
}

std::vector<int> stages_of(const plan::Plan& plan) {
  std::vector<int> stages;
  for (const plan::Task& task : plan.tasks()) stages.push_back(task.stage());
  return stages;
}

plan::Plan plan_for(const Job& job) {
  return prepare_job({job, SourceMap()}, {}).plan;
}

Outcome run_poisoned(const Job& job, const Operators& operators = {}) {
  return run_job(job, operators, [](CarrierSetup& setup) { setup.poison = true; });
}

testing::AssertionResult same_bits(const Outcome& got, const Outcome& wanted) {
  for (size_t step = 0; step < wanted.steps.size(); ++step) {
    if (got.steps.at(step).at("loss") == wanted.steps[step].at("loss")) continue;
    return testing::AssertionFailure() << "the loss of step " << step + 1 << " differs";
  }
  if (got.tensors == wanted.tensors) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the weights differ";
}

// Passes its input on and its gradient back, and tells of each call.
Operator watched(const std::string& name, const std::function<void(KernelCall&)>& on_forward,
                 const std::function<void()>& on_gradient) {
  return {.name = name,
          .shapes = [](std::span<const TensorType> in,
                       const Attributes&) { return std::vector{in[0]}; },
          .kernel =
              [on_forward](KernelCall& call) {
                std::ranges::copy(call.inputs[0].values<float>(),
                                  call.outputs[0].values<float>().begin());
                if (on_forward) on_forward(call);
              },
          .gradient =
              [on_gradient](const GradientCall& call) {
                std::ranges::copy(call.output_gradients[0].values<float>(),
                                  call.input_gradients[0].values<float>().begin());
                if (on_gradient) on_gradient();
              }};
}

class Backward : public JobTest {
 protected:
  std::string csv(const std::string& rows) { return folder_.write("schedule.csv", rows); }

  // A fresh GPT-2 with dropout everywhere and a tied head.
  Job gpt(int layers) {
    Job job = case_job("gpt2");
    folder_.write("config.json",
                  fmt::format(R"({{"model_type": "gpt2", "vocab_size": 97, "n_layer": {},
                                    "n_embd": 16, "n_head": 4, "n_positions": 12}})",
                              layers));
    job.mutable_model()->set_path(folder_.path());
    job.set_steps(2);
    job.set_device("cpu");  // emulated GPUs would take minutes
    return job;
  }

  // The second task has the user's operator `on_rows` on the path of its activations, and
  // `on_weight` on that of its weight. The first has `at_start`.
  Job with_operators(const std::string& rows) {
    return laid_out(job(R"(program {
        input { name: 'x' shape: [-1, 2] }
        param { name: 'a' shape: [2, 2] } param { name: 'b' shape: [2, 2] }
        task { op { type: 'at_start' inputs: 'x' outputs: 'seen' }
               op { type: 'linear' inputs: ['seen', 'a'] outputs: 'h' } }
        task { op { type: 'on_rows' inputs: 'h' outputs: 'g' }
               op { type: 'tanh' inputs: 'b' outputs: 'bent' }
               op { type: 'on_weight' inputs: 'bent' outputs: 'w' }
               op { type: 'linear' inputs: ['g', 'w'] outputs: 'y' }
               op { type: 'mse' inputs: ['y', 'x'] outputs: 'loss' } }
        loss: 'loss' }
        data { batch_size: 2 } optimizer { name: 'sgd' lr: 0.1 } steps: 1 device: 'cpu')",
                        {{"x", noise({2, 2}, 1)}}),
                    {.pp = 2, .micro_batches = 2, .schedule = csv(rows)});
  }

  // Eight like tasks, t0 to t7, with any further fields.
  static std::string chain(const std::string& rest, const std::map<int, std::string>& fields = {},
                           int tasks = 8) {
    std::string text = "program { input { name: 'h0' shape: [-1, 64] }";
    for (int i = 0; i < tasks; ++i) {
      text += fmt::format(
          "param {{ name: 'w{0}' shape: [64, 64] }} task {{ name: 't{0}' {2} "
          "op {{ type: 'linear' inputs: ['h{0}', 'w{0}'] outputs: 'h{1}' }} }}",
          i, i + 1, fields.contains(i) ? fields.at(i) : "");
    }
    return text + fmt::format("fetch: 'h{}' }} data {{ path: 'unread' batch_size: 64 }}", tasks) +
           rest;
  }

 private:
  TemporaryFolder folder_;
};

TEST_F(Backward, VirtualStagesGoRoundTheRanksOrDownAndBack) {
  EXPECT_THAT(stages_of(plan_of(chain("mesh { pp: 2 } schedule { name: 'interleaved' }"))),
              ElementsAre(0, 0, 1, 1, 0, 0, 1, 1));
  EXPECT_THAT(stages_of(plan_of(chain("mesh { pp: 2 } schedule { name: 'zb-v' }"))),
              ElementsAre(0, 0, 1, 1, 1, 1, 0, 0));
  EXPECT_THAT(
      stages_of(plan_of(chain("mesh { pp: 2 } schedule { name: 'zb-v' }", {{3, "stage: 3"}}))),
      ElementsAre(0, 1, 1, 0, 0, 0, 0, 0));
}

TEST_F(Backward, FewTasksAreSharedEvenlyAndLeaveNoRankIdle) {
  const std::vector<int> six =
      stages_of(plan_of(chain("mesh { pp: 2 } schedule { name: 'zb-v' }", {}, 6)));
  EXPECT_EQ(std::ranges::count(six, 0), 3);
  const std::string file = csv("0F0,1F0,1B0,0B0\n2F0,3F0,3B0,2B0\n");
  EXPECT_THAT(stages_of(plan_of(chain("schedule { name: '" + file + "' }", {}, 2))),
              ElementsAre(0, 1));
}

TEST_F(Backward, CutsPlaceEveryTaskAndAreChecked) {
  const auto cut = [](const std::string& names) {
    return plan_of(chain("mesh { pp: 2 } schedule { name: 'interleaved' cuts: [" + names + "] }",
                         {{1, "stage: 0"}}));
  };
  EXPECT_THAT(stages_of(cut("'t1', 't2', 't7'")), ElementsAre(0, 1, 0, 0, 0, 0, 0, 1));
  EXPECT_TRUE(throws_with<InputError>([&] { cut("'t1', 'u2', 't7'"); }, {R"(unknown task "u2")"}));
  EXPECT_TRUE(throws_with<InputError>([&] { cut("'t1', 't5', 't2'"); },
                                      {R"(stage 3 would start at task "t2")", R"(after "t5")"}));
  EXPECT_TRUE(throws_with<InputError>([&] { cut("'t0', 't1', 't2'"); },
                                      {R"(stage 1 would start at task "t0")"}));
}

TEST_F(Backward, WTakesAllThatFeedsOnlyParameters) {
  const Operators operators{watched("at_start", {}, {}), watched("on_rows", {}, {}),
                            watched("on_weight", {}, {})};
  const plan::Plan plan = build_plan(with_operators("0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1I1,1W0,1W1\n"),
                                     SourceMap(), operators);
  EXPECT_THAT(types_in(plan, Node::BACKWARD, 1),
              ElementsAre("mse_sum_grad", "linear_grad_input", "on_rows"));
  EXPECT_THAT(types_in(plan, Node::WEIGHT, 1),
              ElementsAre("linear_grad_weight", "on_weight", "tanh_grad", "sum_to"));
}

TEST_F(Backward, CollectivesOverMpStayInI) {
  Job job = laid_out(gpt(2), {.pp = 2, .mp = 2, .micro_batches = 4, .schedule = "zb-h1"});
  job.set_recompute(true);
  const plan::Plan plan = plan_for(job);
  for (const int stage : {0, 1}) {
    EXPECT_THAT(types_in(plan, Node::BACKWARD, stage), testing::Contains("ALL_REDUCE"));
    EXPECT_THAT(types_in(plan, Node::BACKWARD, stage), Each(testing::Ne("linear_grad_weight")));
    EXPECT_THAT(types_in(plan, Node::WEIGHT, stage),
                Each(testing::Not(testing::StartsWith("ALL_"))));
  }
}

TEST_F(Backward, FewerMicroBatchesThanStagesMatchUnderSplitAndInterleavedSchedules) {
  Job mlp = case_job("mlp");
  mlp.set_steps(2);
  const Outcome wanted = run_job(laid_out(mlp, {}));
  for (const char* schedule : {"interleaved", "zb-h1", "zb-h2", "zb-v", "auto"}) {
    for (const int micro_batches : {1, 3}) {
      const Layout layout{.pp = 4, .micro_batches = micro_batches, .schedule = schedule};
      EXPECT_TRUE(matches(run_poisoned(laid_out(mlp, layout)), wanted)) << layout;
    }
  }
}

TEST_F(Backward, BackwardsInAnotherOrderThanForwardsRunInThatOrderAndMatch) {
  const std::string file =
      csv("0F2,0F0,0F3,0F1,0I1,0I3,0W3,0I0,0I2,0W0,0W2,0W1\n"
          "1F0,1F3,1I3,1F2,1F1,1I1,1B2,1I0,1W1,1W3,1W0\n");
  const Job job = laid_out(gpt(2), {.dp = 2, .pp = 2, .micro_batches = 4, .schedule = file});
  EXPECT_EQ(passes_of(plan_for(job), 0), "F2 F0 F3 F1 B1 B3 W3 B0 B2 W0 W2 W1");
  EXPECT_EQ(passes_of(plan_for(job), 1), "F0 F3 B3 F2 F1 B1 B2 W2 B0 W1 W3 W0");
  EXPECT_TRUE(matches(run_poisoned(job), run_job(laid_out(gpt(2), {}))));
}

TEST_F(Backward, TheReductionWaitsForTheLastWOfAWeightTiedWithinARank) {
  const Job job = laid_out(gpt(2), {.dp = 2, .pp = 2, .micro_batches = 3, .schedule = "zb-v"});
  const plan::Plan plan = plan_for(job);
  for (const plan::Param& param : plan.params()) EXPECT_EQ(param.stages_size(), 1) << param.name();
  EXPECT_THAT(types_in(plan, Node::BACKWARD, 0), Each(testing::Ne("bucket")));
  EXPECT_THAT(types_in(plan, Node::WEIGHT, 0), testing::Contains("bucket"));
  EXPECT_TRUE(matches(run_poisoned(job), run_job(laid_out(gpt(2), {}))));
}

TEST_F(Backward, RecomputationChangesNoBitOfARunWithDropout) {
  const Outcome wanted = run_job(laid_out(gpt(2), {}));
  for (const Layout& layout : {Layout{}, Layout{.pp = 2, .mp = 2, .micro_batches = 3},
                               Layout{.pp = 4, .micro_batches = 4, .schedule = "zb-h1"}}) {
    Job job = laid_out(gpt(2), layout);
    const Outcome kept = run_job(job);
    job.set_recompute(true);
    const Outcome recomputed = run_poisoned(job);
    EXPECT_TRUE(same_bits(recomputed, kept)) << layout;
    EXPECT_TRUE(matches(recomputed, wanted)) << layout;
  }
}

TEST_F(Backward, WithRecomputationAFurtherBlockCostsOnlyTheInputsOfItsTwoTasks) {
  const auto bytes = [&](int layers, bool recompute) {
    Job job = laid_out(gpt(layers), {.micro_batches = 2, .schedule = "gpipe"});
    job.set_recompute(recompute);
    return plan_for(job).graphs(0).lanes(0).arena_bytes();
  };
  constexpr int64_t kInputBytes = sizeof(float) * 8 * 12 * 16;  // of the whole batch
  EXPECT_EQ(bytes(8, true) - bytes(7, true), 2 * kInputBytes);
  EXPECT_GT(bytes(8, false) - bytes(7, false), 10 * kInputBytes);
}

TEST_F(Backward, RecomputationRunsAUsersOperatorOnlyOnce) {
  std::vector<int64_t> rows;
  const auto count = [&](KernelCall& call) {
    rows.push_back(call.first_row);
    call.outputs[0].values<float>()[0] += static_cast<float>(rows.size());
  };
  const Operators operators{watched("at_start", {}, {}), watched("on_rows", count, {}),
                            watched("on_weight", {}, {})};
  Job job = with_operators("0F0,0F1,0B0,0B1\n1F1,1B1,1F0,1B0\n");
  const Outcome kept = run_job(job, operators);
  rows.clear();
  job.set_recompute(true);
  EXPECT_TRUE(same_bits(run_poisoned(job, operators), kept));
  EXPECT_THAT(rows, ElementsAre(1, 0));
}

TEST_F(Backward, ARankWhoseForwardIsLateRunsAPendingWUnlessToldNotTo) {
  std::mutex mutex;
  std::condition_variable changed;
  std::string calls;  // on stage 1
  bool fills = true;
  const auto note = [&](char call) {
    const std::scoped_lock lock(mutex);
    calls += call;
    changed.notify_all();
  };
  const auto hold_second_back = [&](KernelCall& call) {
    std::unique_lock lock(mutex);
    const std::string awaited = fills ? "FIW" : "FI";
    if (call.first_row == 1)
      changed.wait_for(lock, std::chrono::seconds(20), [&] { return calls.starts_with(awaited); });
  };
  const Operators operators{watched("at_start", hold_second_back, {}),
                            watched(
                                "on_rows", [&](KernelCall&) { note('F'); }, [&] { note('I'); }),
                            watched("on_weight", {}, [&] { note('W'); })};
  Job job = with_operators("0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1I1,1W0,1W1\n");
  const Outcome filled = run_poisoned(job, operators);
  EXPECT_EQ(std::exchange(calls, ""), "FIWFIW");

  fills = false;
  job.mutable_schedule()->set_fill_bubbles(false);
  EXPECT_TRUE(same_bits(run_job(job, operators), filled));
  EXPECT_EQ(calls, "FIFIWW");
}

TEST_F(Backward, FillingBubblesChangesNoBit) {
  for (const Layout& layout : {Layout{.dp = 2, .pp = 2, .micro_batches = 4, .schedule = "zb-v"},
                               Layout{.pp = 3, .mp = 2, .micro_batches = 8, .schedule = "zb-h2"}}) {
    Job job = laid_out(case_job("tied"), layout);
    job.set_steps(2);
    const Outcome filled = run_poisoned(job);
    job.mutable_schedule()->set_fill_bubbles(false);
    EXPECT_TRUE(same_bits(run_job(job), filled)) << layout;
  }
}

}  // namespace
}  // namespace sortie
