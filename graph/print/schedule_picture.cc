#include "graph/print/schedule_picture.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/markup.h"
#include "base/text.h"
#include "graph/print/words.h"

namespace sortie {
namespace {

// Neighbouring chunks of a stage alternate between a deep shade and a pale one.
struct Look {
  const char* meaning;
  std::array<const char*, 2> fills;
  std::array<int, 2> terminal_fills;  // of the 256 colours
};

constexpr std::array<Look, 4> kLooks{{
    {"forward", {"#2f6fbd", "#a9cbf2"}, {25, 153}},
    {"whole backward", {"#b8500f", "#f6c39a"}, {130, 223}},
    {"input gradient", {"#7d4bb5", "#d3bcf0"}, {91, 183}},
    {"weight gradient", {"#257d4d", "#a8dfbd"}, {29, 151}},
}};

std::string time_of(int64_t ticks, const SchedulePicture& picture) {
  return fmt::format("{:.9g}", static_cast<double>(ticks) / picture.ticks_per_unit);
}

// By chunk: 0 for a stage's first, 1 for its second, and so on in turn.
std::vector<int> shades_of(const Pipeline& pipeline) {
  std::vector<int> visits(pipeline.stages);
  std::vector<int> shades;
  shades.reserve(pipeline.stage_of_chunk.size());
  for (const int stage : pipeline.stage_of_chunk) shades.push_back(visits[stage]++ % 2);
  return shades;
}

std::vector<Action::Kind> kinds_in(const StageActions& stages) {
  std::vector<Action::Kind> kinds;
  for (const Action::Kind kind :
       {Action::kForward, Action::kBackward, Action::kInput, Action::kWeight}) {
    const auto has_kind = [kind](const std::vector<Action>& actions) {
      return std::ranges::count(actions, kind, &Action::kind) > 0;
    };
    if (std::ranges::any_of(stages, has_kind)) kinds.push_back(kind);
  }
  return kinds;
}

// Of the actions that take any time; 1 if none does.
int64_t shortest_action(const Playback& playback) {
  int64_t shortest = std::max<int64_t>(playback.makespan, 1);
  for (const std::vector<Playback::Interval>& times : playback.times) {
    for (const Playback::Interval& time : times) {
      if (time.end > time.start) shortest = std::min(shortest, time.end - time.start);
    }
  }
  return shortest;
}

std::string figures_of(const SchedulePicture& picture) {
  return fmt::format("makespan {}, bubble {:.2f}%, at most {:.4g} in flight",
                     time_of(picture.playback.makespan, picture), 100 * picture.playback.bubble,
                     std::ranges::max(peak_in_flight(picture.pipeline, picture.actions)));
}

enum class Label { kLetters, kMicroBatch, kWhole };  // FFF, F0 or 2F0

// The case of letters tells micro-batches apart.
std::string cell_of(const Action& action, Label label, size_t width) {
  const char letter = letter_of(action.kind);
  std::string cell;
  if (label == Label::kLetters) {
    cell.assign(width,
                action.micro_batch % 2 == 0 ? letter : static_cast<char>(std::tolower(letter)));
  } else {
    cell = label == Label::kWhole ? name_of(action) : letter + std::to_string(action.micro_batch);
    cell.resize(width, ' ');
  }
  return cell;
}

}  // namespace

std::string schedule_to_text(const SchedulePicture& picture, int columns, bool coloured) {
  constexpr int kLeastColumns = 20;
  const Pipeline& pipeline = picture.pipeline;
  const bool with_chunk = pipeline.chunks() > pipeline.stages;
  const std::vector<int> shades = shades_of(pipeline);
  const size_t digits = std::to_string(pipeline.stages - 1).size();
  const auto margin_of = [&](int stage) { return fmt::format("rank {:>{}} ", stage, digits); };
  const auto longest_name =
      name_of({pipeline.chunks() - 1, Action::kForward, pipeline.micro_batches - 1}).size();
  const double room = std::max<double>(columns - std::ssize(margin_of(0)), kLeastColumns);
  const auto makespan = static_cast<double>(std::max<int64_t>(picture.playback.makespan, 1));
  const auto shortest = static_cast<double>(shortest_action(picture.playback));
  double per_shortest =
      std::min<double>(longest_name + (with_chunk ? 1 : 0), room * shortest / makespan);
  if (per_shortest > 1)
    per_shortest = std::floor(per_shortest);  // so that equal actions look equal
  Label label = Label::kLetters;
  if (per_shortest > static_cast<double>(std::to_string(pipeline.micro_batches - 1).size())) {
    const bool all_fits = per_shortest > static_cast<double>(longest_name);
    label = with_chunk && all_fits ? Label::kWhole : Label::kMicroBatch;
  }
  const auto column_of = [&](int64_t time) {
    return static_cast<size_t>(std::lround(static_cast<double>(time) / shortest * per_shortest));
  };

  std::string text = fmt::format(
      "{}: {}, {}, {}\n\n", printable(picture.name), counted(pipeline.stages, "rank"),
      counted(pipeline.chunks(), "virtual stage"), counted(pipeline.micro_batches, "micro-batch"));
  for (int stage = 0; stage < pipeline.stages; ++stage) {
    text += margin_of(stage);
    size_t column = 0;
    for (size_t i = 0; i < picture.actions[stage].size(); ++i) {
      const Action& action = picture.actions[stage][i];
      const size_t begin = column_of(picture.playback.times[stage][i].start);
      text.append(begin - column, '.');
      column = column_of(picture.playback.times[stage][i].end);
      const std::string cell = cell_of(action, label, column - begin);
      const int shade = shades[action.chunk];
      text += !coloured || cell.empty()
                  ? cell
                  : fmt::format("\x1b[48;5;{};38;5;{}m{}\x1b[0m",
                                kLooks.at(action.kind).terminal_fills.at(shade),
                                shade == 0 ? 231 : 16, cell);
    }
    text.append(column_of(picture.playback.makespan) - column, '.') += '\n';
  }
  if (per_shortest < 1) text += "Some actions are too short to show. --format svg has them all.\n";
  text += '\n';
  for (const Action::Kind kind : kinds_in(picture.actions)) {
    text += fmt::format("{} {}   ", letter_of(kind), kLooks.at(kind).meaning);
  }
  return text + ". idle\n" + figures_of(picture) + '\n';
}

std::string schedule_to_svg(const SchedulePicture& picture) {
  constexpr double kLeft = 56;
  constexpr double kRight = 12;
  constexpr int kTop = 30;
  constexpr int kRow = 20;
  constexpr int kLegend = 28;
  constexpr int kLegendStep = 130;
  constexpr double kPixelsPerForward = 22;  // of a rank's whole share, so pictures compare
  constexpr double kPixelsPerDigit = 6;
  constexpr double kLeastWidth = 640;
  constexpr double kMostWidth = 16000;
  const Pipeline& pipeline = picture.pipeline;
  double work = 1;
  for (int chunk = 0; chunk < pipeline.chunks(); ++chunk) {
    work += static_cast<double>(duration_of({chunk, Action::kForward}, pipeline) +
                                duration_of({chunk, Action::kBackward}, pipeline));
  }
  const auto makespan = static_cast<double>(std::max<int64_t>(picture.playback.makespan, 1));
  const double scale =
      std::min(3 * kPixelsPerForward * pipeline.stages / work, kMostWidth / makespan);
  const int bottom = kTop + kRow * pipeline.stages;

  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1}" viewBox="0 0 {0:.0f} {1}" )"
      R"(font-family="sans-serif" font-size="11" fill="#222">)"
      "\n"
      R"(<rect width="100%" height="100%" fill="#fff"/>)"
      "\n"
      R"(<text x="{2}" y="20" font-size="13"><tspan font-weight="bold">{3}</tspan>: {4}</text>)"
      "\n",
      std::max(kLeft + makespan * scale + kRight, kLeastWidth), bottom + kLegend, kLeft,
      escape_markup(picture.name), figures_of(picture));
  const std::vector<int> shades = shades_of(pipeline);
  for (int stage = 0; stage < pipeline.stages; ++stage) {
    const int y = kTop + kRow * stage;
    svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="end">rank {}</text>)"
                       R"(<rect x="{}" y="{}" width="{:.6g}" height="{}" fill="#eee"/>)"
                       "\n",
                       kLeft - 6, y + 13, stage, kLeft, y, makespan * scale, kRow - 2);
    for (size_t i = 0; i < picture.actions[stage].size(); ++i) {
      const Action& action = picture.actions[stage][i];
      const Playback::Interval time = picture.playback.times[stage][i];
      const double x = kLeft + static_cast<double>(time.start) * scale;
      const double width = static_cast<double>(time.end - time.start) * scale;
      const int shade = shades[action.chunk];
      svg += fmt::format(R"(<rect x="{:.6g}" y="{}" width="{:.6g}" height="{}" fill="{}">)"
                         "<title>{}, {} to {}</title></rect>",
                         x, y, std::max(width - 1, width / 2), kRow - 2,
                         kLooks.at(action.kind).fills.at(shade), name_of(action),
                         time_of(time.start, picture), time_of(time.end, picture));
      const std::string number = std::to_string(action.micro_batch);
      if (width > kPixelsPerDigit * static_cast<double>(number.size())) {
        svg +=
            fmt::format(R"(<text x="{:.6g}" y="{}" text-anchor="middle"{}>{}</text>)",
                        x + (width - 1) / 2, y + 13, shade == 0 ? R"( fill="#fff")" : "", number);
      }
      svg += '\n';
    }
  }
  double x = kLeft;
  for (const Action::Kind kind : kinds_in(picture.actions)) {
    svg += fmt::format(R"(<rect x="{}" y="{}" width="10" height="10" fill="{}"/>)"
                       R"(<text x="{}" y="{}">{} {}</text>)"
                       "\n",
                       x, bottom + 7, kLooks.at(kind).fills[0], x + 14, bottom + 16,
                       letter_of(kind), kLooks.at(kind).meaning);
    x += kLegendStep;
  }
  if (std::ranges::count(shades, 1) > 0) {
    svg += fmt::format(R"(<text x="{}" y="{}">pale: every second chunk of a rank</text>)"
                       "\n",
                       x, bottom + 16);
  }
  return svg + "</svg>\n";
}

std::string schedule_to_json(const SchedulePicture& picture) {
  const Pipeline& pipeline = picture.pipeline;
  std::vector<std::string> ranks;
  for (int stage = 0; stage < pipeline.stages; ++stage) {
    std::vector<std::string> actions;
    for (const Playback::Interval& time : picture.playback.times[stage]) {
      actions.push_back(fmt::format(R"({{"action": "{}", "start": {}, "end": {}}})",
                                    name_of(picture.actions[stage][actions.size()]),
                                    time_of(time.start, picture), time_of(time.end, picture)));
    }
    ranks.push_back('[' + join(actions) + ']');
  }
  return fmt::format(R"({{
  "schedule": {},
  "pp": {},
  "micro_batches": {},
  "rank_of_virtual_stage": [{}],
  "makespan": {},
  "bubble": {:.9g},
  "peak_in_flight": [{:.9g}],
  "timeline": [
    {}
  ]
}}
)",
                     nlohmann::json(picture.name).dump(), pipeline.stages, pipeline.micro_batches,
                     fmt::join(pipeline.stage_of_chunk, ", "),
                     time_of(picture.playback.makespan, picture), picture.playback.bubble,
                     fmt::join(peak_in_flight(pipeline, picture.actions), ", "),
                     join(ranks, ",\n    "));
}

}  // namespace sortie
