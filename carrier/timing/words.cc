#include "carrier/timing/words.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "base/text.h"

namespace sortie {
namespace {

using timing::Timings;

constexpr size_t kMostRanksShown = 8;
constexpr size_t kMostLinksShown = 4;

// The `most` items of the greatest weight, in their own order.
template <typename Items, typename Weight>
auto heaviest(const Items& items, size_t most, Weight weight) {
  std::vector<int> chosen(items.size());
  for (int i = 0; i < items.size(); ++i) chosen[i] = i;
  std::ranges::stable_sort(chosen, std::greater(),
                           [&](int i) { return std::invoke(weight, items[i]); });
  chosen.resize(std::min(most, chosen.size()));
  std::ranges::sort(chosen);
  return chosen;
}

std::string rank_table(const Timings& timings) {
  const std::vector<TimeColumn> columns = used_columns(timings);
  std::string text = "  rank stage";
  for (const TimeColumn& column : columns) text += fmt::format(" {}", column.name);
  for (const int id : heaviest(timings.ranks(), kMostRanksShown, busy_ms)) {
    const Timings::Rank& rank = timings.ranks(id);
    text += fmt::format("\n  {:4} {:5}", rank.rank(), rank.stage());
    for (const TimeColumn& column : columns) {
      text += fmt::format(" {:>{}}", format_share((rank.*column.ms)(), own_step_ms(rank)),
                          std::string_view(column.name).size());
    }
  }
  if (static_cast<size_t>(timings.ranks_size()) > kMostRanksShown) {
    text += fmt::format("\n  (the busiest {} of {} ranks)", kMostRanksShown, timings.ranks_size());
  }
  return text;
}

std::string describe_link(const Timings::Link& link) {
  std::string text = fmt::format("  link {} -> {}: {} a step", link.from(), link.to(),
                                 format_bytes(std::llround(link.bytes())));
  if (!link.has_latency()) return text;
  return fmt::format("{}, latency p50 {}, p99 {}", text, format_ms(link.latency().p50_ms()),
                     format_ms(link.latency().p99_ms()));
}

}  // namespace

std::string format_ms(double milliseconds) {
  const auto three_digits = [](double value, const char* unit) {
    return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : value < 100 ? 1 : 0, unit);
  };
  if (milliseconds < 1) return three_digits(milliseconds * 1000, "us");
  if (milliseconds < 1000) return three_digits(milliseconds, "ms");
  return three_digits(milliseconds / 1000, "s");
}

std::string format_share(double part, double whole) {
  return fmt::format("{:.0f}%", whole > 0 ? 100 * part / whole : 0);
}

std::vector<TimeColumn> used_columns(const Timings& timings) {
  std::vector<TimeColumn> columns;
  for (const TimeColumn& column : kTimeColumns) {
    const auto is_used = [&](const Timings::Rank& rank) { return (rank.*column.ms)() > 0; };
    if (std::ranges::any_of(timings.ranks(), is_used)) columns.push_back(column);
  }
  return columns;
}

const char* name_of(timing::Activity activity) {
  const auto* column = std::ranges::find(kTimeColumns, activity, &TimeColumn::activity);
  return column != kTimeColumns.end() ? column->name : "weight gradient";
}

double busy_ms(const Timings::Rank& rank) {
  return rank.input_ms() + rank.forward_ms() + rank.backward_ms() + rank.optimizer_ms() +
         rank.output_ms();
}

double own_step_ms(const Timings::Rank& rank) {
  double ms = 0;
  for (const TimeColumn& column : kTimeColumns) ms += (rank.*column.ms)();
  return ms;
}

std::string summarize(const Timings& timings) {
  std::vector<std::string> lines{
      fmt::format("A step takes {} (the mean of {}):", format_ms(timings.step_ms()),
                  counted(std::llround(timings.timed_steps()), "timed step")),
      rank_table(timings)};
  for (const int id : heaviest(timings.links(), kMostLinksShown, &Timings::Link::delay_ms)) {
    lines.push_back(describe_link(timings.links(id)));
  }
  if (static_cast<size_t>(timings.links_size()) > kMostLinksShown) {
    lines.push_back(
        fmt::format("  (the costliest {} of {} links)", kMostLinksShown, timings.links_size()));
  }
  for (const Timings::Finding& finding : timings.diagnosis()) {
    lines.push_back(fmt::format("Diagnosis: {}\n  {}", finding.text(), finding.advice()));
  }
  if (timings.diagnosis().empty()) lines.emplace_back("Diagnosis: nothing stands out.");
  return join(lines, "\n");
}

}  // namespace sortie
