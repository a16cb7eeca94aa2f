#include <fmt/core.h>
#include <gmock/gmock.h>

#include "graph/builder.h"
#include "proto/views.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

using plan::Instruction;
using plan::Node;
using testing::ElementsAre;

plan::Plan mlp_plan(const Layout& layout) {
  Job job = laid_out(case_job("mlp"), layout);
  job.mutable_data()->set_batch_size(2 * layout.dp * layout.micro_batches);
  return build_plan(job);
}

// A chain of linear tasks, each with its width and any further fields.
std::string chain(const std::vector<std::pair<int, std::string>>& tasks, const std::string& rest) {
  std::string text = "program { input { name: 'h0' shape: [-1, 64] }";
  int in = 64;
  for (size_t i = 0; i < tasks.size(); ++i) {
    text += fmt::format(
        "param {{ name: 'w{0}' shape: [{2}, {3}] }} task {{ name: 't{0}' {4} "
        "op {{ type: 'linear' inputs: ['h{0}', 'w{0}'] outputs: 'h{1}' }} }}",
        i, i + 1, tasks[i].first, in, tasks[i].second);
    in = tasks[i].first;
  }
  return text + rest;
}

std::vector<int> stages_of(const plan::Plan& plan) {
  std::vector<int> stages;
  for (const plan::Task& task : plan.tasks()) stages.push_back(task.stage());
  return stages;
}

// As in "F0 F1 B0".
std::string passes_of(const plan::Plan& plan, int stage) {
  std::string text;
  for (const plan::Lane::Entry& entry : plan.graphs(0).lanes(stage).order()) {
    if (entry.kind() != plan::Lane::Entry::FIRE) continue;
    const Node::Role role = plan.graphs(0).nodes(entry.id()).role();
    if (role != Node::FORWARD && role != Node::BACKWARD) continue;
    text += fmt::format("{}{}{}", text.empty() ? "" : " ", role == Node::FORWARD ? 'F' : 'B',
                        entry.index());
  }
  return text;
}

std::vector<int> buffers_between(const plan::Plan& plan, Node::Role from, Node::Role to) {
  const plan::Graph& graph = plan.graphs(0);
  std::multimap<int, int> by_stage;
  for (const plan::Edge& edge : graph.edges()) {
    if (graph.nodes(edge.from()).role() != from || graph.nodes(edge.to()).role() != to) continue;
    by_stage.emplace(graph.nodes(edge.from()).stage(), edge.buffer());
  }
  std::vector<int> buffers;
  buffers.reserve(by_stage.size());
  for (const auto& entry : by_stage) buffers.push_back(entry.second);
  return buffers;
}

std::vector<const Instruction*> instructions_of(const plan::Plan& plan, Node::Role role) {
  std::vector<const Instruction*> found;
  for (const Node& node : plan.graphs(0).nodes()) {
    if (node.role() != role) continue;
    for (const Instruction& instruction : node.instructions()) found.push_back(&instruction);
  }
  return found;
}

TEST(Placement, TheHeaviestStageIsAsLightAsItCanBe) {
  const plan::Plan plan = plan_of(chain({{1024, ""}, {64, ""}, {64, ""}, {64, ""}, {64, ""}},
                                        "} mesh { pp: 2 } data { batch_size: 512 }"));
  EXPECT_THAT(stages_of(plan), ElementsAre(0, 1, 1, 1, 1));
}

TEST(Placement, FreeTasksAreBalancedBetweenThePins) {
  const std::pair<int, std::string> free{64, ""};
  EXPECT_THAT(
      stages_of(plan_of(chain({free, free, {64, "stage: 0"}, free, free}, "} mesh { pp: 3 }"))),
      ElementsAre(0, 0, 0, 1, 2));
  EXPECT_THAT(stages_of(plan_of(chain({free, free, {64, "stage: 2"}, free}, "} mesh { pp: 3 }"))),
              ElementsAre(0, 1, 2, 2));
}

TEST(Schedules, OneFOneBWarmsUpThenAlternatesAndGpipeDoesNot) {
  const plan::Plan plan = mlp_plan({.pp = 3, .micro_batches = 4});
  EXPECT_EQ(passes_of(plan, 0), "F0 F1 F2 B0 F3 B1 B2 B3");
  EXPECT_EQ(passes_of(plan, 1), "F0 F1 B0 F2 B1 F3 B2 B3");
  EXPECT_EQ(passes_of(plan, 2), "F0 B0 F1 B1 F2 B2 F3 B3");
  EXPECT_EQ(passes_of(mlp_plan({.pp = 3, .micro_batches = 3, .schedule = "gpipe"}), 2),
            "F0 F1 F2 B0 B1 B2");
}

TEST(Buffers, UnderOneFOneBAStageHasASlotForEachStageFromItOn) {
  const plan::Plan plan = mlp_plan({.pp = 4, .micro_batches = 8});
  EXPECT_THAT(buffers_between(plan, Node::FORWARD, Node::BACKWARD), ElementsAre(4, 3, 2, 1));
  EXPECT_THAT(buffers_between(plan, Node::FORWARD, Node::FORWARD), ElementsAre(2, 2, 2));
}

TEST(Buffers, AFastStageDoesNotRunFarAheadOfASlowOne) {
  const plan::Plan plan =
      plan_of(chain({{8, ""}, {4096, ""}}, "} mesh { pp: 2 } schedule { micro_batches: 64 }"));
  EXPECT_THAT(buffers_between(plan, Node::FORWARD, Node::FORWARD), ElementsAre(2));
}

TEST(Buffers, TheJobsOwnBufferIsKeptAndReordersTheSchedule) {
  const std::vector<std::pair<int, std::string>> tasks{
      {64, "stage: 0"}, {64, "stage: 1"}, {64, "stage: 0"}};
  const std::string rest = "} mesh { pp: 2 } schedule { micro_batches: 3 }";
  EXPECT_EQ(passes_of(plan_of(chain(tasks, rest)), 0), "F0 F1 F0 F2 F1 F2");
  const plan::Plan plan = plan_of(chain(tasks, "edge { from: 't0' to: 't2' buffer: 1 }" + rest));
  EXPECT_EQ(passes_of(plan, 0), "F0 F0 F1 F1 F2 F2");
  EXPECT_EQ(plan.graphs(0).edges().rbegin()->buffer(), 1);
}

TEST(Memory, UnderOneFOneBFourAndSixtyFourMicroBatchesTakeTheSame) {
  for (const int pp : {1, 2, 4}) {
    const plan::Plan few = mlp_plan({.pp = pp, .micro_batches = 4});
    const plan::Plan many = mlp_plan({.pp = pp, .micro_batches = 64});
    const plan::Plan gpipe = mlp_plan({.pp = pp, .micro_batches = 64, .schedule = "gpipe"});
    for (int stage = 0; stage < pp; ++stage) {
      const int64_t bytes = many.graphs(0).lanes(stage).arena_bytes();
      EXPECT_EQ(bytes, few.graphs(0).lanes(stage).arena_bytes()) << "pp " << pp;
      EXPECT_GT(gpipe.graphs(0).lanes(stage).arena_bytes(), 8 * bytes);
    }
  }
}

TEST(Memory, AForwardChainReusesItsTemporaries) {
  const auto arena = [](size_t tasks) {
    return plan_of(chain({tasks, {64, ""}}, "}")).graphs(0).lanes(0).arena_bytes();
  };
  EXPECT_EQ(arena(50), arena(2));
}

TEST(Split, ABlockCostsOneSumEachWay) {
  const plan::Plan plan = mlp_plan({.mp = 2});
  for (const Node::Role role : {Node::FORWARD, Node::BACKWARD}) {
    const auto instructions = instructions_of(plan, role);
    std::vector<Instruction::Collective> started;
    for (const Instruction* instruction : instructions) {
      if (instruction->kind() == Instruction::START) started.push_back(instruction->collective());
    }
    EXPECT_EQ(started, std::vector(6, Instruction::ALL_REDUCE));
  }
}

TEST(Split, WeightGradientsAreSeparableFromTheRestOfBackward) {
  const plan::Plan plan = mlp_plan({.mp = 2});
  const plan::Graph& graph = plan.graphs(0);
  const auto is_gradient = [&](int value) {
    return graph.storages(graph.values(value).storage()).region() == plan::Storage::GRADIENTS;
  };
  for (const Instruction* instruction : instructions_of(plan, Node::BACKWARD)) {
    EXPECT_EQ(instruction->weight_gradient(), is_gradient(instruction->outputs(0)));
    EXPECT_FALSE(instruction->weight_gradient() && instruction->has_ring());
    EXPECT_TRUE(std::ranges::none_of(instruction->inputs(), is_gradient));
  }
}

TEST(Buckets, StartWhileBackwardStillHasWorkToDo) {
  const plan::Plan plan = plan_of(chain({4, {512, ""}}, R"(
      task { op { type: 'mean' inputs: 'h4' outputs: 'loss' } } loss: 'loss' }
      mesh { dp: 2 } optimizer { name: 'sgd' })"));
  std::string backward;
  for (const Instruction* instruction : instructions_of(plan, Node::BACKWARD)) {
    if (instruction->weight_gradient()) backward += 'W';
    if (instruction->kind() == Instruction::START) backward += 'r';
  }
  EXPECT_EQ(backward, "WrWrWrWr");
}

TEST(Plan, DoesNotGrowWithTheReplicas) {
  const size_t few = mlp_plan({.dp = 2, .pp = 4, .mp = 2, .micro_batches = 8}).ByteSizeLong();
  const size_t many = mlp_plan({.dp = 4096, .pp = 4, .mp = 2, .micro_batches = 8}).ByteSizeLong();
  EXPECT_LT(many, few + 16);
}

TEST(Plan, RingsAndInterceptorsFollowTheAxisOrder) {
  Job job = laid_out(case_job("tied"), {.dp = 2, .pp = 2, .mp = 2});
  const auto members = [&](const std::string& ring) {
    const plan::Plan plan = build_plan(job);
    return ring_members(*std::ranges::find(plan.rings(), ring, &plan::Ring::name), mesh_of(plan),
                        5);
  };
  EXPECT_THAT(members("stage 0 to 1"), ElementsAre(5, 7));
  EXPECT_THAT(members("dp of stage 0"), ElementsAre(1, 5));
  EXPECT_THAT(members("weights tied across stages 0 1"), ElementsAre(1, 5, 3, 7));
  for (const char* axis : {"pp", "mp", "dp"}) job.mutable_mesh()->add_order(axis);
  EXPECT_THAT(members("stage 0 to 1"), ElementsAre(1, 5));
  EXPECT_THAT(members("mp of stage 1"), ElementsAre(5, 7));
  EXPECT_THAT(members("dp of stage 1"), ElementsAre(4, 5));
}

}  // namespace
}  // namespace sortie
