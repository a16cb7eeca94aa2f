#include "carrier/checkpoint/delays.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "carrier/checkpoint/manifest.h"
#include "proto/views.h"
#include "runtime/exec/delay_line.h"

namespace sortie {
namespace {

bool differs_by_replica(const plan::DelayLine& line) {
  return line.kind() == plan::DelayLine::BY_MICRO_BATCH;
}

std::string layout_of(const plan::Plan& plan, const plan::DelayLine& line) {
  std::string type = to_string(TensorType{dtype_of(line.dtype()), shape_from(line.shape())});
  if (line.kind() == plan::DelayLine::BY_STEP) return type;
  if (!differs_by_replica(line))
    return type + " in batches of " + std::to_string(plan.batch_size());
  return fmt::format("{} for {} on {}", type, counted(line.tokens(), "micro-batch"),
                     counted(replicas_of(plan), "replica"));
}

}  // namespace

void record_delay_lines(const plan::Plan& plan, checkpoint::Manifest& manifest) {
  for (const plan::DelayLine& line : plan.delay_lines()) {
    checkpoint::DelayLine& recorded = *manifest.add_delay_lines();
    recorded.set_name(line.name());
    recorded.set_layout(layout_of(plan, line));
    recorded.set_elements(DelayLine::bytes_of(plan, line) / static_cast<int64_t>(sizeof(float)) *
                          (differs_by_replica(line) ? replicas_of(plan) : 1));
  }
}

std::string difference_in_delay_lines(const checkpoint::Manifest& saved,
                                      const checkpoint::Manifest& now) {
  for (const checkpoint::DelayLine& is : now.delay_lines()) {
    const auto was =
        std::ranges::find(saved.delay_lines(), is.name(), &checkpoint::DelayLine::name);
    if (was == saved.delay_lines().end()) {
      return fmt::format("the delayed tensor {} is new", quote(is.name()));
    }
    if (was->layout() == is.layout() && was->elements() == is.elements()) continue;
    return fmt::format("the delayed tensor {} was {} and is now {}", quote(is.name()),
                       printable(was->layout()), is.layout());
  }
  return "";
}

void add_delay_holdings(const RankState& rank, bool owned_only, std::vector<Holding>& holdings) {
  const int replica = replica_of(rank.plan, rank.at);
  for (int index = 0; index < rank.plan.delay_lines_size(); ++index) {
    const plan::DelayLine& line = rank.plan.delay_lines(index);
    const int copy = differs_by_replica(line) ? replica : 0;
    if (line.stage() != rank.at.pp || (owned_only && (rank.at.mp != 0 || copy != replica)))
      continue;
    const std::span<float> words = rank.delay_lines[index]->words();
    holdings.push_back({line.name(), kDelayedSlot,
                        Placement::of(Range{copy * std::ssize(words), std::ssize(words)}),
                        words.data(), /*on_host=*/true});
  }
}

}  // namespace sortie
