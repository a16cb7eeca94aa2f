#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "graph/passes/build.h"
#include "graph/passes/read_schedule.h"

namespace sortie {
namespace {

constexpr int64_t kMostTaskFirings = 1 << 20;

// Tokens or firings for each micro-batch, in lowest terms.
struct Rate {
  int64_t times = 1;
  int64_t per = 1;

  Rate scaled(int64_t up, int64_t down) const {
    const int64_t common = std::gcd(times * up, per * down);
    return {times * up / common, per * down / common};
  }
  bool operator==(const Rate&) const = default;
};

std::string in_words(const Rate& rate) {
  return fmt::format("{} for every {}", rate.times,
                     rate.per == 1 ? "micro-batch" : counted(rate.per, "micro-batch"));
}

// A task takes one token from each of its inputs at a time, so they must come at one rate.
Rate input_rate(const ir::Task& task, const ir::Program& program, const std::vector<Rate>& sent,
                const SourceMap& map) {
  if (task.upstream.empty()) return {};
  const auto sender = [&](int id) { return "task " + quote(program.tasks[id].name); };
  const Rate rate = task.reads_data ? Rate{} : sent[task.upstream[0]];
  for (const int other : task.upstream) {
    if (sent[other] == rate) continue;
    map.fail(task.field,
             fmt::format("the inputs of task {} come at different rates: {} sends {}, and {} sends "
                         "{}. Pass one through an amplifier, so that they agree.",
                         quote(task.name), task.reads_data ? "the data" : sender(task.upstream[0]),
                         in_words(rate), sender(other), in_words(sent[other])));
  }
  return rate;
}

}  // namespace

// Finds how often each task fires, and chooses the micro-batch count if the job did not.
void derive_rates(Build& build) {
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  Settings& settings = build.settings;
  if (build.job.has_generation() && !settings.micro_batches) {
    settings.micro_batches = settings.schedule.chunks();
  }
  std::vector<Rate> fired(program.tasks.size());
  std::vector<Rate> sent(program.tasks.size());
  const auto refuse_rate = [&](const ir::Task& task) {
    map.fail(task.field, fmt::format("a step would take over {} firings to reach task {}. Use "
                                     "smaller amplifier settings or fewer micro-batches.",
                                     kMostTaskFirings, quote(task.name)));
  };
  int64_t multiple = 1;
  for (const int id : program.order) {
    const ir::Task& task = program.tasks[id];
    fired[id] =
        input_rate(task, program, sent, map).scaled(task.amplification.reply_up_per_steps, 1);
    sent[id] = fired[id].scaled(1, task.amplification.send_down_per_steps);
    multiple = std::lcm(multiple, sent[id].per);
    if (std::max(fired[id].times, multiple) > kMostTaskFirings) refuse_rate(task);
    if (settings.micro_batches && *settings.micro_batches % multiple != 0) {
      map.fail(
          task.field + ".send_down_per_steps",
          fmt::format("task {} sends {}, so a step's micro-batches must be a multiple of {}, "
                      "and they are {}.",
                      quote(task.name), in_words(sent[id]), multiple, *settings.micro_batches));
    }
  }
  if (!settings.micro_batches) {
    const int64_t rows = divide_up(settings.batch_size, settings.degrees.replicas());
    const int64_t usual = std::min<int64_t>(usual_micro_batches(settings.degrees.stages()), rows);
    settings.micro_batches = static_cast<int>(round_up(usual, multiple));
  }
  for (const int id : program.order) {
    const int64_t firings = *settings.micro_batches / fired[id].per * fired[id].times;
    if (firings > kMostTaskFirings) refuse_rate(program.tasks[id]);
    program.tasks[id].firings = static_cast<int>(firings);
  }
  if (build.job.has_generation()) {
    settings.batch_size = build.job.generation().chunk_tokens() * settings.degrees.replicas() *
                          *settings.micro_batches;
  }
}

}  // namespace sortie
