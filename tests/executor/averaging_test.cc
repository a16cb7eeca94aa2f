#include <gtest/gtest.h>

#include "graph/builder.h"
#include "tests/executor/tables.h"
#include "tests/support/checks.h"

namespace sortie {
namespace {

constexpr const char* kSgd = "name: 'sgd' lr: 0.5 weight_decay: 0.1 warmup_steps: 4 ";

class Averages : public TableTest {
 protected:
  // The weights after each step of a dense run without an average.
  std::vector<Outcome> history() {
    std::vector<Outcome> runs;
    Job job = dense(words(kSgd));
    for (int64_t step = 1, last = job.steps(); step <= last; ++step) {
      job.set_steps(step);
      runs.push_back(run_job(job));
    }
    return runs;
  }

  // What a run must give if step t, counted from 0, has `shares[t]` in its average.
  Outcome expected(const std::vector<Outcome>& runs, const std::vector<double>& shares) {
    Outcome wanted = runs.back();
    for (auto& [name, tensor] : wanted.tensors) {
      std::vector<float> sum(tensor.type.shape.elements());
      for (size_t step = 0; step < runs.size(); ++step) {
        const std::vector<float> values = runs[step].floats(name);
        for (size_t i = 0; i < sum.size(); ++i)
          sum[i] += static_cast<float>(shares[step]) * values[i];
      }
      tensor = floats(tensor.type.shape, sum);
    }
    Job scoring = dense(words("name: 'sgd' lr: 0"));
    scoring.set_weights(file(wanted.tensors));
    for (auto& step : wanted.steps) step.erase("validation_loss");
    wanted.steps.back()["validation_loss"] = run_job(scoring).steps.back().at("validation_loss");
    return wanted;
  }
};

TEST_F(Averages, ValidationAndTheModelHaveTheAverageOnEveryMesh) {
  const std::vector<Outcome> runs = history();
  const std::vector<std::pair<std::string, std::vector<double>>> averages{
      {"average {}", std::vector(11, 1.0 / 11)},
      {"average { start: 8 }", {0, 0, 0, 0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25}},
      {"average { start: 9 decay: 0.9 }", {0, 0, 0, 0, 0, 0, 0, 0, 0.81, 0.09, 0.1}},
      {"average { start: 12 }", {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}}};
  for (const auto& [average, shares] : averages) {
    const Outcome wanted = expected(runs, shares);
    const Job job = words(kSgd + average, "split: 0");
    for (const Layout& layout : {Layout{}, Layout{.pp = 2, .mp = 2, .sharding = 2}}) {
      EXPECT_TRUE(matches(run_job(laid_out(job, layout)), wanted)) << average << ", " << layout;
      EXPECT_TRUE(matches(run_job(laid_out(dense(job), layout)), wanted))
          << average << ", dense, " << layout;
    }
  }
}

TEST_F(Averages, TrainingGoesOnBitForBitAsWithoutIt) {
  for (const char* optimizer : {kSgd, "name: 'adagrad'", "name: 'adamw'", "name: 'lazy_adamw'"}) {
    Job job = laid_out(words(optimizer), {.sharding = 2});
    const Outcome plain = run_job(job);
    job.mutable_optimizer()->mutable_average()->set_decay(0.5);
    const Outcome averaged = run_job(job);
    for (size_t step = 0; step < plain.steps.size(); ++step) {
      for (const char* key : {"loss", "grad_norm"}) {
        EXPECT_EQ(averaged.steps[step].at(key), plain.steps[step].at(key)) << optimizer;
      }
    }
    EXPECT_NE(averaged.floats("table"), plain.floats("table")) << optimizer;
  }
}

TEST_F(Averages, AFrozenParameterIsSavedUnchanged) {
  Job job = words("name: 'sgd' group { match: 'w' frozen: true }");
  const Outcome plain = run_job(job);
  job.mutable_optimizer()->mutable_average();
  EXPECT_EQ(run_job(job).floats("w"), plain.floats("w"));
}

TEST_F(Averages, SettingsOutOfRangeAreRefused) {
  for (const char* bad : {"decay: 1", "decay: -0.5", "decay: nan", "start: 0"}) {
    const Job job = words(std::string(kSgd) + "average { " + bad + " }");
    EXPECT_TRUE(throws_with<InputError>([&] { build_plan(job); }, {"optimizer.average."})) << bad;
  }
}

}  // namespace
}  // namespace sortie
