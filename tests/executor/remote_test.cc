// The remote updater gives what the local one does, wherever its tables are.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "graph/verifier/verifier.h"
#include "tests/support/checks.h"
#include "tests/support/jobs.h"

namespace sortie {
namespace {

Job remote(Job job, int servers, int staleness = 0) {
  job.set_updater("remote");
  job.set_servers(servers);
  job.set_staleness(staleness);
  return job;
}

TEST(RemoteCases, MatchLocalUpdatesOnAnyReplicasServersAndTransport) {
  for (const char* name : {"sparse", "mlp", "tied"}) {
    const Outcome wanted = run_job(laid_out(case_job(name), {}));
    for (int dp = 1; dp <= 3; ++dp) {
      for (int servers = 0; servers <= 2; ++servers) {
        for (const char* transport : {"auto", "tcp"}) {
          const Layout layout{.dp = dp, .transport = transport};
          EXPECT_TRUE(matches(run_job(remote(laid_out(case_job(name), layout), servers)), wanted))
              << name << ", " << layout << ", " << servers << " servers";
        }
      }
    }
  }
}

TEST(RemoteCases, MatchOnPipelinesAndShardsUnderEverySchedule) {
  int servers = 0;
  for (const char* name : {"tied", "gpt2"}) {
    const Outcome wanted = run_job(laid_out(case_job(name), {}));
    for (const Layout& layout : std::vector<Layout>{{2, 2, 1, 3, "gpipe"},
                                                    {1, 2, 2, 3, "1f1b"},
                                                    {1, 2, 1, 4, "interleaved", "tcp"},
                                                    {1, 2, 1, 4, "zb-h1", "auto", 2},
                                                    {2, 2, 1, 4, "zb-h2"},
                                                    {1, 2, 2, 4, "zb-v"},
                                                    {1, 3, 1, 4, "auto"}}) {
      Job job = remote(laid_out(case_job(name), layout), servers++ % 3);
      for (int i = 0; i < job.program().task_size(); ++i) {
        job.mutable_program()->mutable_task(i)->clear_stage();
      }
      EXPECT_TRUE(matches(run_job(job), wanted)) << name << ", " << layout;
    }
  }
}

// Both tasks look one small table up, so most rows that a step needs have just been changed.
class Remote : public JobTest {
 protected:
  static constexpr int64_t kRows = 22;

  struct Words {
    std::string optimizer = "name: 'adagrad' lr: 0.1 eps: 0.001 clip_norm: 0.3";
    std::string table{};
    std::string ids = "a";  // or "sum", which is computed
  };

  static HostTensors words_data(uint64_t key) {
    return {{"a", random_ids({kRows, 2}, 15, key)},
            {"b", random_ids({kRows, 2}, 15, key + 1)},
            {"y", random_ids({kRows}, 5, key + 2)}};
  }

  Job words(const Words& words, const HostTensors& data = words_data(1)) {
    Job made = job(fmt::format(R"(program {{
        input {{ name: 'a' dtype: I64 shape: [-1, 2] }}
        input {{ name: 'b' dtype: I64 shape: [-1, 2] }}
        input {{ name: 'y' dtype: I64 shape: [-1] }}
        param {{ name: 'table' shape: [31, 6] sparse: true {} }}
        param {{ name: 'w' shape: [5, 12] split: 0 }}
        param {{ name: 'bias' shape: [6] init {{ normal: 1 }} }}
        param {{ name: 'gain' shape: [6] init {{ normal: 1 }} frozen: true }}
        task {{ name: 'first'
          op {{ type: 'add' inputs: ['a', 'b'] outputs: 'sum' }}
          op {{ type: 'embedding' inputs: ['{}', 'table'] outputs: 'e' }}
          op {{ type: 'mul' inputs: ['e', 'gain'] outputs: 'scaled' }}
          op {{ type: 'add' inputs: ['scaled', 'bias'] outputs: 'h' }} }}
        task {{ name: 'second'
          op {{ type: 'embedding' inputs: ['b', 'table'] outputs: 'f'
                attr {{ name: 'padding_index' i: 3 }} }}
          op {{ type: 'mul' inputs: ['h', 'f'] outputs: 'g' }}
          op {{ type: 'flatten' inputs: 'g' outputs: 'flat' }}
          op {{ type: 'linear' inputs: ['flat', 'w'] outputs: 'z' }}
          op {{ type: 'cross_entropy' inputs: ['z', 'y'] outputs: 'loss' }} }}
        loss: 'loss' }}
        data {{ batch_size: 5 shuffle: true }} validation {{ every: 3 }}
        optimizer {{ {} }} steps: 8)",
                               words.table, words.ids, words.optimizer),
                   data);
    made.mutable_validation()->add_path(file(words_data(7)));
    return made;
  }

  static void expect_to_match(const Job& job, const std::vector<Layout>& layouts) {
    const Outcome wanted = run_job(job);
    int servers = 0;
    for (const Layout& layout : layouts) {
      const Outcome got = run_job(remote(laid_out(job, layout), servers++ % 3), {},
                                  [](CarrierSetup& setup) { setup.poison = true; });
      EXPECT_TRUE(matches(got, wanted)) << layout << ", " << (servers - 1) % 3 << " servers";
    }
  }
};

TEST_F(Remote, EveryOptimizerGivesTheDenseResultWithDecayGroupsAndAverages) {
  for (const char* optimizer :
       {"name: 'sgd' lr: 0.2 weight_decay: 0.1 decay: 'cosine' warmup_steps: 2",
        "name: 'sgd' lr: 0.2 momentum: 0.9 clip_norm: 0.2",
        "name: 'sgd' lr: 0.2 weight_decay: 0.1 average { decay: 0.7 start: 2 }",
        "name: 'adagrad' lr: 0.1 eps: 0.001 average {}",
        "name: 'adamw' lr: 0.02 eps: 0.001 group{match: 'table' lr_scale: 3 weight_decay: 0.2}"}) {
    Job dense = words({.optimizer = optimizer});
    const Job sparse = dense;
    dense.mutable_program()->mutable_param(0)->clear_sparse();
    const Outcome wanted = run_job(dense);
    for (const int servers : {0, 2}) {
      EXPECT_TRUE(matches(run_job(remote(laid_out(sparse, {.dp = 2}), servers)), wanted))
          << optimizer << ", " << servers << " servers";
    }
  }
}

TEST_F(Remote, LazyAdamWIsTheLocalOne) {
  expect_to_match(words({.optimizer = "name: 'lazy_adamw' lr: 0.02 eps: 0.001"}),
                  {{.dp = 2}, {.pp = 2}});
}

TEST_F(Remote, ASparseTableMayBeTiedSplitOrFrozen) {
  for (const char* table :
       {"", "split: 0", "split: 1", "split: 1 split_groups: 2", "frozen: true"}) {
    SCOPED_TRACE(table);
    expect_to_match(words({.table = table}),
                    {{1, 2, 2, 2}, {2, 1, 2, 1}, {1, 2, 1, 3, "zb-h1", "auto", 2}});
  }
}

TEST_F(Remote, ComputedIdsArePulledAtTheirLookup) {
  Job job = words({.ids = "sum"});
  job.set_recompute(true);
  expect_to_match(job, {{2, 2, 1, 3}, {3, 1, 1, 2, "gpipe", "tcp"}, {1, 2, 2, 2, "zb-h1"}});
}

TEST_F(Remote, SequencesArePrefetchedAsFarAsTheyAreRead) {
  const TemporaryFolder folder;
  Job ragged = job(R"(program {
      input { name: 'ids' dtype: I32 shape: [-1, 9] lengths: 'length' }
      param { name: 'table' shape: [12, 2] sparse: true }
      task { op { type: 'embedding' inputs: ['ids', 'table'] outputs: 'e' }
             op { type: 'tanh' inputs: 'e' outputs: 't' }
             op { type: 'pad' inputs: ['t', 'length'] outputs: 'whole' }
             op { type: 'mean' inputs: 'whole' outputs: 'loss' } } loss: 'loss' }
      data { batch_size: 3 } optimizer { name: 'sgd' lr: 0.5 } steps: 4)");
  ragged.mutable_data()->add_path(folder.write("rows.csv", "1,2,3\n4\n5,1\n7,8,9,10,11\n2,2\n"));
  ragged.mutable_schedule()->set_micro_batches(1);
  EXPECT_TRUE(matches(run_job(remote(ragged, 2)), run_job(ragged)));
}

TEST_F(Remote, OnlyLoadedIdsArePrefetchedAndNoTrainerHasTheTable) {
  const auto plan_for = [&](const std::string& ids) {
    return prepare_job({remote(words({.ids = ids}), 2), SourceMap()}, {}).plan;
  };
  const plan::Plan loaded = plan_for("a");
  EXPECT_EQ(loaded.tables().prefetches_size(), 2);
  EXPECT_EQ(plan_for("sum").tables().prefetches_size(), 0);
  EXPECT_EQ(std::ranges::count(loaded.stages(0).params(), 0, &plan::Stage::Held::param), 0);
}

TEST_F(Remote, NeitherTheTransportNorAnyTimingChangesABit) {
  for (const int staleness : {0, 2}) {
    const Job job = remote(words({}), staleness, staleness);
    const HostTensors wanted = run_job(laid_out(job, {.dp = 3})).tensors;
    for (const char* transport : {"auto", "tcp"}) {
      EXPECT_TRUE(run_job(laid_out(job, {.dp = 3, .transport = transport})).tensors == wanted)
          << transport << ", staleness " << staleness;
    }
  }
}

TEST_F(Remote, ParcelsLargerThanTheirQueueStreamThroughIt) {
  const Job wide = job(R"(program { input { name: 'x' shape: [-1, 1500] }
      param { name: 'w' shape: [1500, 1500] }
      task { op { type: 'linear' inputs: ['x', 'w'] outputs: 'y' }
             op { type: 'mse' inputs: ['y', 'x'] outputs: 'loss' } } loss: 'loss' }
      data { batch_size: 2 } optimizer { name: 'sgd' lr: 0.1 } steps: 2)",
                       {{"x", noise({4, 1500}, 1)}});
  EXPECT_TRUE(matches(run_job(remote(wide, 1)), run_job(wide)));
}

TEST_F(Remote, ABadIdGetsTheLocalError) {
  HostTensors data = words_data(1);
  std::vector<int64_t> ids(2 * kRows, 1);
  ids[2 * 13 + 1] = 31;
  data["a"] = integers({kRows, 2}, ids);
  const Job job = words({}, data);
  for (const Job& tried : {job, remote(job, 0), remote(job, 2, 1)}) {
    EXPECT_TRUE(throws_with<RunError>(
        [&] { run_job(tried); },
        {"row 13 of", "id 31 is out of range: the table's rows are numbered 0 to 30"}));
  }
}

// prediction = table[id] + bias, under mean squared error and plain SGD.
class Stale : public JobTest {
 protected:
  static constexpr int kSteps = 9;
  static constexpr int kBatchSize = 4;
  static constexpr double kRate = 0.2;
  const std::vector<int64_t> ids_{0, 1, 1, 2, 3, 0, 1, 4, 2, 2, 0, 3};
  std::vector<float> targets_{1, -2, 3, 0.5, 2, -1, 0, 4, 1.5, -3, 2, 1};

  Job line(const std::string& looked_up) {
    return job(fmt::format(R"(program {{
        input {{ name: 'id' dtype: I64 shape: [-1] }} input {{ name: 'zero' dtype: I64 shape: [-1] }}
        input {{ name: 'target' shape: [-1, 1] }}
        param {{ name: 'table' shape: [5, 1] sparse: true init {{ constant: 0 }} }}
        param {{ name: 'bias' shape: [1] init {{ constant: 0 }} }}
        task {{ name: 'all' op {{ type: 'add' inputs: ['id', 'zero'] outputs: 'computed' }}
               op {{ type: 'embedding' inputs: ['{}', 'table'] outputs: 'row' }}
               op {{ type: 'add' inputs: ['row', 'bias'] outputs: 'y' }}
               op {{ type: 'mse' inputs: ['y', 'target'] outputs: 'loss' }} }} loss: 'loss' }}
        data {{ batch_size: {} }} optimizer {{ name: 'sgd' lr: {} }} steps: {})",
                           looked_up, kBatchSize, kRate, kSteps),
               {{"id", integers({12}, ids_)},
                {"zero", integers({12}, std::vector<int64_t>(12))},
                {"target", floats({12, 1}, targets_)}});
  }

  // Step s computes with the numbers after update s - 1 - lag.
  Outcome reference(int bias_lag, int table_lag) const {
    Outcome outcome;
    std::vector<std::vector<double>> after{std::vector<double>(6)};  // the table, then the bias
    for (int step = 1; step <= kSteps; ++step) {
      std::vector<double> gradient(6);
      double loss = 0;
      for (int i = 0; i < kBatchSize; ++i) {
        const size_t row = ((step - 1) * kBatchSize + i) % ids_.size();
        const double error = after[std::max(0, step - 1 - table_lag)][ids_[row]] +
                             after[std::max(0, step - 1 - bias_lag)][5] - targets_[row];
        loss += error * error / kBatchSize;
        gradient[ids_[row]] += 2 * error / kBatchSize;
        gradient[5] += 2 * error / kBatchSize;
      }
      std::vector<double> next = after.back();
      double squares = 0;
      for (size_t i = 0; i < next.size(); ++i) {
        next[i] -= kRate * gradient[i];
        squares += gradient[i] * gradient[i];
      }
      after.push_back(next);
      outcome.steps.push_back({{"loss", loss}, {"grad_norm", std::sqrt(squares)}});
    }
    const std::vector<float> last(after.back().begin(), after.back().end());
    outcome.tensors = {{"table", floats({5, 1}, {last.begin(), last.end() - 1})},
                       {"bias", floats({1}, {last.back()})}};
    return outcome;
  }
};

TEST_F(Stale, AStepUsesTheValuesOfExactlySoManyUpdatesEarlier) {
  for (const int staleness : {0, 1, 3, 20}) {
    for (const int servers : {0, 2}) {
      EXPECT_TRUE(matches(run_job(remote(laid_out(line("id"), {.dp = 2}), servers, staleness)),
                          reference(staleness, staleness)))
          << "staleness " << staleness << ", " << servers << " servers";
    }
  }
}

TEST_F(Stale, RowsOfComputedIdsAreNeverStale) {
  EXPECT_TRUE(
      matches(run_job(remote(laid_out(line("computed"), {.dp = 2}), 1, 2)), reference(2, 0)));
}

TEST_F(Stale, ValidationAndCheckpointsChangeNothing) {
  Job job = remote(laid_out(line("id"), {.dp = 2}), 0, 2);
  job.mutable_checkpoint()->set_every(2);
  job.mutable_validation()->add_path(job.data().path(0));
  job.mutable_validation()->set_every(3);
  for (const int servers : {0, 1}) {
    job.set_servers(servers);
    EXPECT_TRUE(matches(run_job(job), reference(2, 2))) << servers << " servers";
  }
}

TEST_F(Stale, ANonFiniteStepIsNamedWithItsCause) {
  targets_[9] = std::numeric_limits<float>::quiet_NaN();
  for (const int staleness : {0, 2}) {
    for (const int servers : {0, 2}) {
      EXPECT_TRUE(throws_with<RunError>(
          [&] { run_job(remote(laid_out(line("id"), {.dp = 2}), servers, staleness)); },
          {"step 3 has loss", "The data has a NaN or an infinity in \"target\""}));
    }
  }
}

// The loss is 1e30, and the gradient's square overflows.
TEST_F(Stale, ANonFiniteNormIsNoticedThoughItComesLate) {
  const Job huge = job(R"(program { input { name: 'x' shape: [-1, 1] }
      param { name: 'w' shape: [1] init { constant: 1 } }
      task { op { type: 'mul' inputs: ['x', 'w'] outputs: 'y' }
             op { type: 'mean' inputs: 'y' outputs: 'loss' } } loss: 'loss' }
      data { batch_size: 1 } optimizer { name: 'sgd' lr: 0.1 } steps: 5)",
                       {{"x", floats({5, 1}, {1, 1e30F, 1, 1, 1})}});
  for (const int staleness : {0, 1, 9}) {
    EXPECT_TRUE(throws_with<RunError>([&] { run_job(remote(huge, 1, staleness)); },
                                      {"step 2 has loss", "gradient norm inf"}));
  }
}

TEST_F(Remote, TheVerifierRefusesTablesThatCouldHangOrLoseAPart) {
  const plan::Plan sound =
      prepare_job({remote(laid_out(words({}), {.dp = 2, .pp = 2}), 2), SourceMap()}, {}).plan;
  const auto refuses = [&](const std::string& cause, const auto& spoil) {
    plan::Plan plan = sound;
    auto& nodes = *plan.mutable_graphs(0)->mutable_nodes();
    spoil(
        *std::ranges::find(nodes, plan::Node::OPTIMIZE, &plan::Node::role)->mutable_instructions(),
        *plan.mutable_tables());
    return throws_with<std::exception>([&] { verify_plan(plan); }, {cause});
  };
  EXPECT_TRUE(
      refuses("for ever", [](auto& instructions, auto&) { instructions.SwapElements(0, 3); }));
  EXPECT_TRUE(refuses("pushes to the tables 0 times", [](auto& instructions, auto&) {
    instructions.RemoveLast();
    instructions.erase(instructions.begin());
  }));
  EXPECT_TRUE(refuses("each part of \"table\" exactly once", [](auto&, plan::Tables& tables) {
    tables.mutable_tables(1)->mutable_rows(0)->set_first(15);
  }));
  EXPECT_TRUE(refuses("one on each server",
                      [](auto&, plan::Tables& tables) { tables.mutable_tables(0)->set_rank(0); }));
}

}  // namespace
}  // namespace sortie
