#include <gtest/gtest.h>

#include "tests/support/checks.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

// `body` is line 2 of a program, and `rest` is line 3 of the job.
testing::AssertionResult refused(const std::string& body, const std::string& rest,
                                 std::initializer_list<std::string_view> parts) {
  const std::string job =
      "program { input { name: 'x' shape: [-1, 4] } input { name: 'y' dtype: I64 shape: -1 } "
      "param { name: 'w' shape: [12, 4] split: 0 }\n" +
      body + "}\n" + rest;
  const ShapeRule same = [](auto inputs, auto&) { return std::vector{inputs[0]}; };
  const Operators operators{{.name = "opaque", .shapes = same, .kernel = [](KernelCall&) {}}};
  return throws_with<InputError>([&] { plan_of(job, operators); }, parts);
}

std::string op(const std::string& type, const std::string& inputs, const std::string& output,
               const std::string& more = "") {
  return " op { type: '" + type + "' inputs: [" + inputs + "] outputs: '" + output + "' " + more +
         "}";
}

std::string task(const std::string& name, const std::string& fields) {
  return "task { name: '" + name + "' " + fields + "}";
}

const std::string kLinear = op("linear", "'x', 'w'", "h");
const std::string kClassifier =
    task("a", kLinear + op("cross_entropy", "'h', 'y'", "loss")) + "loss: 'loss'";
const std::string kSgd = "optimizer { name: 'sgd' }";

TEST(Refusals, AnOpThatDoesNotFitItsInputs) {
  const auto refused_op = [](const std::string& text, std::string_view part) {
    return refused(task("a", text), "", {"job.pbtxt:2: ", part});
  };
  EXPECT_TRUE(refused_op(op("linear", "'x'", "h"), "it has 1 input, but takes 2 to 3 (x, w, b)"));
  EXPECT_TRUE(refused_op(op("linear", "'x', 'x'", "h"), "without the batch"));
  EXPECT_TRUE(refused_op(op("add", "'x', 'y'", "h"), "b is I64 [-1], but must have dtype F32"));
  EXPECT_TRUE(refused_op(op("add", "'x', 'w'", "h"), "axis 0 is -1 in one input and 12"));
  EXPECT_TRUE(refused_op(
      op("cast", "'y'", "f", "attr { name: 'to' s: 'F32' }") + op("add", "'x', 'f'", "h"),
      "would meet another axis"));
  EXPECT_TRUE(
      refused_op(op("relu", "'x'", "h", "outputs: 'g'"), "makes 1 output, but the job names 2"));
  EXPECT_TRUE(refused_op(op("scale", "'x'", "h"), "attribute \"factor\" is missing"));
  EXPECT_TRUE(refused_op(op("scale", "'x'", "h", "attr { name: 'facter' f: 1 }"),
                         "Did you mean \"factor\""));
  EXPECT_TRUE(refused_op(op("dropout", "'x'", "h", "attr { name: 'p' f: 2 }"), "from 0 to 1"));
  EXPECT_TRUE(refused_op(op("opaque", "", "h"), "needs `type: SOURCE`"));
}

TEST(Refusals, ACycleIsPrinted) {
  EXPECT_TRUE(refused(task("a", op("add", "'x', 'q'", "p")) + task("b", op("relu", "'p'", "q")), "",
                      {"cycle", "task \"a\" reads \"q\" from task \"b\"",
                       "task \"b\" reads \"p\" from task \"a\""}));
  EXPECT_TRUE(refused(task("a", op("relu", "'p'", "p")), "", {"cycle", "reads \"p\""}));
  EXPECT_TRUE(
      refused(task("a", kLinear) + task("b", op("relu", "'h'", "q")) + "edge { from: 'b' to: 'a' }",
              "", {"cycle", "task \"a\" has an edge from task \"b\""}));
}

TEST(Refusals, ABufferThatNoOrderSuitsIsPrintedWithTheSizeThatWould) {
  const std::string body = task("a", "") +
                           task("gather", "type: AMPLIFIER send_down_per_steps: 3") +
                           task("spread", "type: AMPLIFIER reply_up_per_steps: 3") + task("d", "") +
                           "edge { from: 'a' to: 'gather' } edge { from: 'gather' to: 'spread' }"
                           "edge { from: 'spread' to: 'd' } edge { from: 'a' to: 'd' buffer: ";
  EXPECT_TRUE(refused(
      body + "2 }", "mesh { pp: 2 } schedule { micro_batches: 6 }",
      {"job.pbtxt:2: ", "has buffer 2, which is too small",
       "\"a\" on stage 0 waits for \"d\" on stage 1 to release micro-batch 0", "at least 3"}));
  EXPECT_NO_THROW(
      plan_of("program {" + body + "3 } } mesh { pp: 2 } schedule { micro_batches: 6 }"));
}

TEST(Refusals, RatesThatDoNotAgree) {
  const std::string triple = task("up", "type: AMPLIFIER reply_up_per_steps: 3" + kLinear);
  EXPECT_TRUE(refused(triple + task("b", op("cross_entropy", "'h', 'y'", "loss")), "",
                      {"different rates", "task \"up\" sends 3 for every micro-batch"}));
  EXPECT_TRUE(refused(task("a", "type: AMPLIFIER send_down_per_steps: 3"),
                      "schedule { micro_batches: 4 }", {"a multiple of 3, and they are 4"}));
  EXPECT_TRUE(refused(task("a", "run_per_steps: 3"), "", {"needs `type: AMPLIFIER`"}));
  EXPECT_TRUE(refused(task("a", "type: AMPLIFIER run_per_steps: 3 run_at_offset: 3"), "",
                      {"run_at_offset is 3, but must be from 0 to 2"}));
  EXPECT_TRUE(
      refused(task("a", "type: AMPLIFIER run_per_steps: 2" + op("relu", "'w'", "v")) + "fetch: 'v'",
              "", {"cannot be sent empty"}));
}

TEST(Refusals, AGradientThatWouldBeSilentlyWrong) {
  const std::string loss = op("mean", "'g'", "loss");
  EXPECT_TRUE(refused(task("a", kLinear + op("opaque", "'h'", "g") + loss) + "loss: 'loss'", kSgd,
                      {"op \"opaque\", which has no gradient"}));
  EXPECT_TRUE(
      refused(task("a", "type: AMPLIFIER run_per_steps: 2" + op("linear", "'x', 'w'", "g") + loss) +
                  "loss: 'loss'",
              kSgd, {"does not run once for each micro-batch"}));
  EXPECT_TRUE(refused(kClassifier + task("b", op("tanh", "'loss'", "t")), kSgd,
                      {"a mean over the whole batch"}));
  EXPECT_TRUE(
      refused(task("a", kLinear) + "loss: 'h'", kSgd, {"\"h\" is F32 [-1, 12], not a loss"}));
  EXPECT_TRUE(refused(task("a", kLinear), kSgd, {"job.pbtxt:3: ", "no loss"}));
}

TEST(Refusals, SettingsOutOfRangeOrWithoutEffect) {
  const auto refused_setting = [](const std::string& text, std::string_view part) {
    return refused(kClassifier, text, {"job.pbtxt:3: ", part});
  };
  EXPECT_TRUE(refused_setting("mesh { dp: 0 }", "mesh.dp is 0"));
  EXPECT_TRUE(refused_setting("mesh { dp: 2 order: ['pp', 'mp'] }", "leaves out dp"));
  EXPECT_TRUE(refused_setting("mesh { order: ['pp', 'pp'] }", "twice"));
  EXPECT_TRUE(refused_setting("schedule { name: 'gpip' }", "Did you mean \"gpipe\""));
  EXPECT_TRUE(refused_setting("optimizer { name: 'adam' }", "Did you mean \"adamw\""));
  EXPECT_TRUE(refused_setting("optimizer { name: 'adamw' momentum: 0.9 }", "no setting momentum"));
  EXPECT_TRUE(refused_setting("optimizer { name: 'sgd' lr: nan }", "finite"));
  EXPECT_TRUE(
      refused_setting("optimizer { name: 'sgd' group { match: 'v' } }", "matches no parameter"));
}

TEST(Refusals, HeadsThatMpDoesNotDivide) {
  const std::string attention =
      R"(input { name: 's' shape: [-1, 5, 4] })" +
      task("a", op("linear", "'s', 'w'", "qkv") +
                    op("causal_attention", "'qkv'", "mixed", "attr { name: 'heads' i: 2 }"));
  EXPECT_TRUE(refused(attention, "mesh { mp: 3 }", {"2 heads cannot be shared evenly by mp 3"}));
}

}  // namespace
}  // namespace sortie
