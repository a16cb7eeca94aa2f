// Task graphs written by hand: sources, amplifiers, sinks and users' operators.
#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <semaphore>
#include <thread>

#include "tests/support/checks.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;

std::vector<TensorType> like_input(std::span<const TensorType> inputs, const Attributes&) {
  return {inputs[0]};
}

// Emits 0, 1, 2, ... below `end`.
void count_up(KernelCall& call) {
  const int64_t left = std::max<int64_t>(0, call.attributes.integer("end") - call.first_row);
  call.end_of_stream = left < call.rows;
  call.rows = std::min(call.rows, left);
  const std::span numbers = call.outputs[0].values<float>().first(call.rows);
  std::iota(numbers.begin(), numbers.end(), static_cast<float>(call.first_row));
}

void keep_even(KernelCall& call) {
  call.rows = 0;
  for (const float number : call.inputs[0].values<float>()) {
    if (static_cast<int>(number) % 2 == 0) call.outputs[0].values<float>()[call.rows++] = number;
  }
}

class Streams : public JobTest {
 protected:
  Job stream(int end, const std::string& tasks, const std::string& rest = "") {
    return job(
        "program { task { name: 'numbers' type: SOURCE op { type: 'count_up' outputs: 'n' "
        "attr { name: 'end' i: " +
        std::to_string(end) + " } } }" + tasks + "}" + rest);
  }

  std::vector<float> collected_;
  Operators operators_{
      {"count_up",
       [](auto, auto&) {
         return std::vector<TensorType>{{DType::kF32, {kBatch}}};
       },
       count_up},
      {.name = "keep_even", .shapes = like_input, .kernel = keep_even, .changes_rows = true},
      {"running_sum", like_input,
       [sum = 0.0F](KernelCall& call) mutable {
         for (int64_t i = 0; i < call.rows; ++i) {
           call.outputs[0].values<float>()[i] = sum += call.inputs[0].values<float>()[i];
         }
       }},
      {"collect", [](auto, auto&) { return std::vector<TensorType>{}; },
       [this](KernelCall& call) {
         std::ranges::copy(call.inputs[0].values<float>(), std::back_inserter(collected_));
       }},
  };
};

TEST_F(Streams, RunUntilTheSourceEndsAndGiveTheSameRowsOnAnyMesh) {
  for (const int end : {0, 10, 25}) {
    const Job halves = stream(end, R"(
        task { op { type: 'keep_even' inputs: 'n' outputs: 'even' } }
        task { op { type: 'scale' inputs: 'even' outputs: 'half' attr { name: 'factor' f: 0.5 } } }
        fetch: 'half')",
                              "data { batch_size: 10 }");
    std::vector<float> wanted((end + 1) / 2);
    std::iota(wanted.begin(), wanted.end(), 0);
    for (const Layout& layout : {Layout{}, Layout{.dp = 2, .pp = 3, .mp = 2, .micro_batches = 4},
                                 Layout{.pp = 3, .micro_batches = 10, .transport = "tcp"}}) {
      EXPECT_THAT(run_job(laid_out(halves, layout), operators_).floats("half"),
                  ElementsAreArray(wanted))
          << layout;
    }
  }
}

TEST_F(Streams, EachOpKeepsItsOwnStateAndASinkSeesEachRowOnce) {
  const Job sums = stream(5, R"(
      task { op { type: 'running_sum' inputs: 'n' outputs: 'once' }
             op { type: 'running_sum' inputs: 'once' outputs: 'twice' } }
      task { type: SINK op { type: 'collect' inputs: 'twice' } })",
                          "data { batch_size: 2 }");
  run_job(laid_out(sums, {.pp = 3, .mp = 2, .micro_batches = 2}), operators_);
  EXPECT_THAT(collected_, ElementsAre(0, 1, 4, 10, 20));
}

TEST_F(Streams, ASourceRunsOnceHoweverManyMpRanksReadIt) {
  std::atomic<int> next = 0;
  operators_[0].kernel = [&](KernelCall& call) {
    call.outputs[0].values<float>()[0] = static_cast<float>(++next);
    call.rows = 1;
    call.end_of_stream = next == 3;
  };
  const Job spread = stream(0, R"(
      param { name: 'ones' shape: [2, 1] split: 0 init { constant: 1 } }
      task { op { type: 'column' inputs: 'n' outputs: 'c' }
             op { type: 'linear' inputs: ['c', 'ones'] outputs: 'twice' } } fetch: 'twice')");
  operators_.push_back({"column",
                        [](auto, auto&) {
                          return std::vector<TensorType>{{DType::kF32, {kBatch, 1}}};
                        },
                        [](KernelCall& call) {
                          std::ranges::copy(call.inputs[0].values<float>(),
                                            call.outputs[0].values<float>().begin());
                        }});
  EXPECT_THAT(
      run_job(laid_out(spread, {.pp = 2, .mp = 2, .micro_batches = 2}), operators_).floats("twice"),
      ElementsAre(1, 1, 2, 2, 3, 3));
}

TEST_F(Streams, ARowReachesTheSinkWhileTheSourceStillWaitsForTheNext) {
  std::counting_semaphore<> collected(1);
  operators_[0].kernel = [&](KernelCall& call) {
    if (!collected.try_acquire_for(std::chrono::seconds(20)))
      throw RunError("the last row is held up");
    count_up(call);
  };
  operators_[3].kernel = [&, collect = operators_[3].kernel](KernelCall& call) {
    collect(call);
    collected.release();
  };
  const Job slow_middle = stream(7, R"(
      task { name: 'a' op { type: 'tanh' inputs: 'n' outputs: 'a' } op { type: 'gelu' inputs: 'a' outputs: 'b' } }
      task { op { type: 'running_sum' inputs: 'b' outputs: 'c' } }
      task { type: SINK op { type: 'collect' inputs: 'c' } }
      edge { from: 'numbers' to: 'a' buffer: 4 })",
                                 "data { batch_size: 4 }");
  run_job(laid_out(slow_middle, {.pp = 4, .micro_batches = 4}), operators_);
  EXPECT_EQ(collected_.size(), 7);
}

TEST_F(Streams, AmplifiersRepeatSkipAndKeepTheLast) {
  const auto amplified = [&](const std::string& settings, const std::string& op) {
    const Job one = stream(6,
                           "task { type: AMPLIFIER " + settings + " op { type: '" + op +
                               R"(' inputs: 'n' outputs: 'a' } }
                               task { op { type: 'identity' inputs: 'a' outputs: 'b' } } fetch: 'b')",
                           "data { batch_size: 3 }");
    const Outcome outcome = run_job(laid_out(one, {.pp = 3, .micro_batches = 3}), operators_);
    EXPECT_EQ(outcome.tensors, run_job(laid_out(one, {.micro_batches = 3}), operators_).tensors);
    return outcome.floats("b");
  };
  EXPECT_THAT(amplified("reply_up_per_steps: 2", "identity"),
              ElementsAre(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5));
  EXPECT_THAT(amplified("send_down_per_steps: 3", "running_sum"), ElementsAre(3, 15));
  EXPECT_THAT(amplified("run_per_steps: 2 run_at_offset: 1", "identity"), ElementsAre(1, 3, 5));
  EXPECT_THAT(amplified("run_per_steps: 3 run_at_offset: 1 send_down_per_steps: 3", "identity"),
              ElementsAre(1, 4));
}

TEST_F(Streams, CanBeTrainedOnAndEndAtTheSameStepOnAnyMesh) {
  const Job trained =
      stream(16, R"(
      param { name: 'w' init { constant: 0 } }
      task { op { type: 'keep_even' inputs: 'n' outputs: 'x' }
             op { type: 'mul' inputs: ['x', 'w'] outputs: 'y' } }
      task { op { type: 'mse' inputs: ['y', 'x'] outputs: 'loss' } } loss: 'loss')",
             "data { batch_size: 8 } optimizer { name: 'sgd' lr: 0.001 momentum: 0.5 }");
  const Outcome wanted = run_job(trained, operators_);
  ASSERT_EQ(wanted.steps.size(), 2);
  EXPECT_EQ(wanted.steps[0].at("loss"), (0 + 4 + 16 + 36) / 4);
  EXPECT_TRUE(matches(
      run_job(laid_out(trained, {.dp = 2, .pp = 3, .micro_batches = 3}), operators_), wanted));
}

TEST_F(Streams, RowsThatNoLongerAgreeAreNamed) {
  const Job uneven =
      stream(4, R"(task { name: 'join' op { type: 'keep_even' inputs: 'n' outputs: 'even' }
                                         op { type: 'add' inputs: ['n', 'even'] outputs: 'sum' } })");
  EXPECT_TRUE(throws_with<RunError>([&] { run_job(uneven, operators_); },
                                    {"task \"join\"", "one input has 4 rows and another 2"}));
}

TEST_F(Streams, AnOperatorThatBreaksItsContractStopsTheRunByName) {
  const Job faulty = laid_out(
      stream(4, "task { name: 'bad' op { type: 'faulty' inputs: 'n' outputs: 'm' } }"), {.pp = 2});
  const auto stops = [&](std::function<void(KernelCall&)> kernel, bool changes_rows,
                         std::string_view cause) {
    Operators operators = operators_;
    operators.push_back({"faulty", like_input, std::move(kernel), nullptr, changes_rows});
    return throws_with<RunError>([&] { run_job(faulty, operators); },
                                 {"rank 1 failed", "task \"bad\"", cause});
  };
  EXPECT_TRUE(stops([](KernelCall& call) { --call.rows; }, false, "changes_rows"));
  EXPECT_TRUE(stops([](KernelCall& call) { ++call.rows; }, true, "emitted 5 rows"));
  EXPECT_TRUE(stops([](KernelCall& call) { call.end_of_stream = true; }, true, "end_of_stream"));
  EXPECT_TRUE(stops([](KernelCall&) { throw 42; }, false, "threw something"));
}

TEST_F(Streams, AStuckOperatorIsAStallAndAnIdleSourceIsNot) {
  Job slow =
      laid_out(stream(1, "task { op { type: 'running_sum' inputs: 'n' outputs: 'm' } } fetch: 'm'",
                      "stall_timeout: 1"),
               {.pp = 2});
  const auto with_pause = [&](size_t index) {
    Operators operators = operators_;
    operators[index].kernel = [kernel = operators[index].kernel](KernelCall& call) {
      std::this_thread::sleep_for(std::chrono::seconds(3));
      kernel(call);
    };
    return operators;
  };
  EXPECT_THAT(run_job(slow, with_pause(0)).floats("m"), ElementsAre(0));
  EXPECT_TRUE(throws_with<RunError>(
      [&] { run_job(slow, with_pause(2)); },
      {"no rank has made progress for 1 s", R"(inside operator "running_sum")"}));
}

}  // namespace
}  // namespace sortie
