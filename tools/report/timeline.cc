// Positions are percentages, so that the page can zoom by making the picture wider.
#include <fmt/core.h>

#include <algorithm>

#include "base/markup.h"
#include "carrier/timing/words.h"
#include "tools/report/figures.h"

namespace sortie {
namespace {

using Timeline = timing::Timings::Timeline;

constexpr int kRowHeight = 32;  // as in the style sheet
constexpr int kBarHeight = 26;
constexpr int kAxisHeight = 22;
constexpr double kNarrowestLabelled = 0.3;  // percent
// Below this, a bar has room for its number only when zoomed.
constexpr double kNarrowestAlwaysLabelled = 1.4;

std::string draw_row(const Timeline::Row& row, const timing::Shape& shape, int top, double scale) {
  std::string svg;
  for (int i = 0; i < row.node_size(); ++i) {
    const timing::Activity activity = row.activity(i);
    const double ms = std::max(0.0F, row.end_ms(i) - row.begin_ms(i));
    const bool named = row.node(i) >= 0 && shape.nodes(row.node(i)).activity() == activity;
    svg += fmt::format(
        R"(<rect class="{}" x="{:.4f}%" y="{}" width="{:.4f}%" height="{}"><title>{}, micro-batch {}: {}</title></rect>)",
        colour_class(activity), row.begin_ms(i) * scale, top, ms * scale, kBarHeight,
        named ? escape_markup(shape.nodes(row.node(i)).name()) : name_of(activity), row.firing(i),
        format_ms(ms));
    const bool numbered = activity == timing::FORWARD || activity == timing::BACKWARD ||
                          activity == timing::WEIGHT_GRADIENT;
    if (!numbered || ms * scale < kNarrowestLabelled) continue;
    svg += fmt::format(R"(<text class="number{}" x="{:.4f}%" y="{}">{}</text>)",
                       ms * scale < kNarrowestAlwaysLabelled ? " fine" : "",
                       (row.begin_ms(i) + ms / 2) * scale, top + kBarHeight / 2 + 4, row.firing(i));
  }
  return svg;
}

}  // namespace

std::string colour_class(timing::Activity activity) {
  std::string name = name_of(activity);
  std::ranges::replace(name, ' ', '-');
  return name;
}

std::string draw_timeline(const timing::Timings& timings) {
  const Timeline& timeline = timings.timeline();
  double length = 1e-6;
  for (const Timeline::Row& row : timeline.rows()) {
    for (const float end : row.end_ms()) length = std::max<double>(length, end);
  }
  const double scale = 100 / length;
  const int bottom = timeline.rows_size() * kRowHeight;
  std::string svg;
  for (const double ms : ticks_between(0, length * 0.95, 8)) {
    svg += fmt::format(
        R"(<line class="grid" x1="{0:.3f}%" x2="{0:.3f}%" y2="{1}"/><text x="{0:.3f}%" dx="4" y="{1}">{2}</text>)",
        ms * scale, bottom + kAxisHeight - 6, ms > 0 ? format_ms(ms) : "0");
  }
  std::string names;
  for (int i = 0; i < timeline.rows_size(); ++i) {
    names += fmt::format("<div>rank {}</div>", timeline.rows(i).rank());
    svg += draw_row(timeline.rows(i), timings.shape(), i * kRowHeight + 3, scale);
  }
  return fmt::format(
      R"(<div class="timeline"><div class="names">{}</div><div class="scroll"><svg height="{}">{}</svg></div></div>)",
      names, bottom + kAxisHeight, svg);
}

}  // namespace sortie
