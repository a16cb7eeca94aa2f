#include "graph/planner/median_costs.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace sortie {
namespace {

using timing::Costs;

template <typename Sample, typename Figure>
double median(const std::vector<const Sample*>& samples, Figure figure) {
  std::vector<double> values;
  values.reserve(samples.size());
  for (const Sample* sample : samples) values.push_back(std::invoke(figure, *sample));
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Costs::Channel median_channel(const std::vector<const Costs::Channel*>& samples) {
  Costs::Channel channel;
  channel.set_latency_ms(median(samples, &Costs::Channel::latency_ms));
  channel.set_gigabytes_per_s(median(samples, &Costs::Channel::gigabytes_per_s));
  return channel;
}

}  // namespace

Costs median_costs(std::span<const Costs> rounds) {
  Costs costs;
  std::vector<const Costs*> all;
  std::vector<const Costs::Channel*> links;
  std::vector<const Costs::Channel*> sums;
  std::map<std::tuple<std::string, double, int>, std::vector<const Costs::Task*>> tasks;
  const auto samples_of = [&](const Costs::Task& task) -> auto& {
    return tasks[{task.name(), task.rows(), task.mp()}];
  };
  for (const Costs& round : rounds) {
    all.push_back(&round);
    if (round.has_link()) links.push_back(&round.link());
    if (round.has_all_reduce()) sums.push_back(&round.all_reduce());
    for (const Costs::Task& task : round.tasks()) {
      if (samples_of(task).empty()) *costs.add_tasks() = task;
      samples_of(task).push_back(&task);
    }
  }
  if (!links.empty()) *costs.mutable_link() = median_channel(links);
  if (!sums.empty()) *costs.mutable_all_reduce() = median_channel(sums);
  costs.set_optimizer_ms_per_million(median(all, &Costs::optimizer_ms_per_million));
  costs.set_micro_batch_overhead_ms(median(all, &Costs::micro_batch_overhead_ms));
  for (Costs::Task& task : *costs.mutable_tasks()) {
    const std::vector<const Costs::Task*>& samples = samples_of(task);
    task.set_forward_ms(median(samples, &Costs::Task::forward_ms));
    task.set_input_gradient_ms(median(samples, &Costs::Task::input_gradient_ms));
    task.set_weight_gradient_ms(median(samples, &Costs::Task::weight_gradient_ms));
  }
  return costs;
}

}  // namespace sortie
