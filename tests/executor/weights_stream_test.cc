#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <ostream>
#include <sstream>
#include <string>

#include "tests/support/checks.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

// Cannot seek, and is full after `room` bytes.
class Drain : public std::streambuf {
 public:
  explicit Drain(size_t room = std::numeric_limits<size_t>::max()) : room_(room) {}

  std::string bytes;
  std::streamsize largest_write = 0;

 private:
  std::streamsize xsputn(const char* data, std::streamsize count) override {
    largest_write = std::max(largest_write, count);
    const size_t taken = std::min<size_t>(count, room_ - bytes.size());
    bytes.append(data, taken);
    return static_cast<std::streamsize>(taken);
  }

  size_t room_;
};

std::string contents(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

auto to_stream(std::ostream& stream) {
  return [&stream](CarrierSetup& setup) { setup.options.weights_out = &stream; };
}

using StreamedWeights = JobTest;

TEST_F(StreamedWeights, AreTheBytesOfTheModelFileOnAnyMesh) {
  for (const Layout& layout : {Layout{}, Layout{.dp = 2, .pp = 2}, Layout{.pp = 2, .mp = 2},
                               Layout{.transport = "tcp", .sharding = 2}}) {
    for (const char* dtype : {"f32", "bf16"}) {
      Job job = laid_out(case_job("tied"), layout);
      job.set_steps(1);
      job.set_save_dtype(dtype);
      Drain drain;
      std::ostream stream(&drain);
      run_job(job, {}, to_stream(stream), [&](const std::string& out) {
        EXPECT_TRUE(drain.bytes == contents(out + "/model.safetensors")) << layout << dtype;
      });
    }
  }
}

// The tables are cut at places that are no multiples of a piece.
TEST_F(StreamedWeights, LargeShardsAreJoinedPieceByPiece) {
  const HostTensors weights{{"rows", noise({70'001, 9}, 1)},
                            {"columns", noise({50'003, 14}, 2)},
                            {"narrow", noise({1, 14}, 3)}};
  const Job frozen = job(R"(
      program {
        input { name: "id" dtype: I64 shape: -1 }
        input { name: "y" shape: [-1, 1] }
        param { name: "rows" shape: [70001, 9] split: 0 frozen: true }
        param { name: "columns" shape: [50003, 14] split: 1 split_groups: 2 frozen: true }
        param { name: "narrow" shape: [1, 14] split: 0 }
        task { op { type: "embedding" inputs: ["id", "rows"] outputs: "unused" } }
        task {
          op { type: "embedding" inputs: ["id", "columns"] outputs: "h" }
          op { type: "linear" inputs: ["h", "narrow"] outputs: "p" }
          op { type: "mse" inputs: ["p", "y"] outputs: "loss" }
        }
        loss: "loss"
      }
      data { batch_size: 2 } optimizer { name: "sgd" lr: 0 } steps: 1)",
                         {{"id", integers({2}, {0, 1})}, {"y", noise({2, 1}, 4)}}, weights);
  Drain drain;
  std::ostream stream(&drain);
  const Outcome outcome = run_job(laid_out(frozen, {.pp = 2, .mp = 3}), {}, to_stream(stream));
  EXPECT_TRUE(outcome.tensors == weights);
  EXPECT_TRUE(read_safetensors(TemporaryFolder().write("streamed", drain.bytes)) == weights);
  EXPECT_LE(drain.largest_write, 1 << 20);
}

TEST_F(StreamedWeights, AStreamThatFailsCostsNothingOfTheFolder) {
  const Job job = laid_out(case_job("mlp"), {.pp = 2});
  const TemporaryFolder out;
  Drain drain(1000);
  std::ostream stream(&drain);
  const auto adjust = [&](CarrierSetup& setup) {
    setup.options.weights_out = &stream;
    setup.options.out = out.path();
  };
  EXPECT_TRUE(throws_with<RunError>([&] { run_job(job, {}, adjust); },
                                    {"cannot write the weights", "They are in " + out.path()}));
  EXPECT_TRUE(read_safetensors(out.path("model.safetensors")) == run_job(job).tensors);
}

TEST_F(StreamedWeights, AreRefusedBeforeTheRunIfTheyCannotBeWritten) {
  std::ofstream unopened;
  unopened.setstate(std::ios::failbit);
  std::ostringstream fine;
  EXPECT_TRUE(throws_with<InputError>(
      [&] { run_carrier(laid_out(case_job("mlp"), {}), {.weights_out = &unopened}); }, {"open"}));
  EXPECT_TRUE(throws_with<InputError>(
      [&] { run_carrier(laid_out(case_job("forward"), {}), {.weights_out = &fine}); },
      {"no optimizer"}));
}

}  // namespace
}  // namespace sortie
