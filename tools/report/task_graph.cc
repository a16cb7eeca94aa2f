// A column for each stage. Nodes of one activity share rows, so a micro-batch's way reads across.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "base/markup.h"
#include "base/text.h"
#include "tools/report/figures.h"

namespace sortie {
namespace {

constexpr int kBoxWidth = 190;
constexpr int kBoxHeight = 42;
constexpr int kColumnWidth = 290;
constexpr int kStageHeight = 66;
constexpr int kLabelWidth = 46;
constexpr int kTop = 44;
constexpr int kTextWidth = kBoxWidth - 20;
constexpr double kNameSize = 13;  // of the fonts, as in the style sheet
constexpr double kTasksSize = 12;
constexpr std::array kBands{timing::INPUT,           timing::FORWARD,   timing::BACKWARD,
                            timing::WEIGHT_GRADIENT, timing::OPTIMIZER, timing::OUTPUT};

struct Box {
  int left = 0;
  int top = 0;
};

std::vector<Box> lay_out(const timing::Shape& shape) {
  std::vector<Box> boxes(shape.nodes_size());
  int first_row = 0;
  for (const timing::Activity band : kBands) {
    std::vector<int> next_row(shape.pp(), first_row);
    for (int id = 0; id < shape.nodes_size(); ++id) {
      const timing::Shape::Node& node = shape.nodes(id);
      if (node.activity() != band) continue;
      boxes[id] = {kLabelWidth + node.stage() * kColumnWidth,
                   kTop + next_row[node.stage()]++ * kStageHeight};
    }
    first_row = std::ranges::max(next_row);
  }
  return boxes;
}

// In ems, and generous, as the reader's font is not known. UTF-8's later bytes take no room.
double width_of(unsigned char byte) {
  const auto is_in = [&](std::string_view letters) {
    return letters.find(static_cast<char>(byte)) != std::string_view::npos;
  };
  if (byte >= 0x80) return (byte & 0xc0U) == 0x80 ? 0 : 1.1;
  if (is_in("mwMW@%&")) return 1.1;
  if (is_in("fijlrt .,:;'!|")) return 0.45;
  return byte >= 'A' && byte <= 'Z' ? 0.8 : 0.68;
}

std::string fitted(const std::string& text, double font_size) {
  const double room = kTextWidth / font_size;
  double width = 0;
  size_t kept = 0;  // if an ellipsis must follow
  for (size_t i = 0; i < text.size(); ++i) {
    width += width_of(text[i]);
    if (width > room) return escape_markup(text.substr(0, kept)) + "…";
    if (width + 1 <= room) kept = i + 1;
  }
  return escape_markup(text);
}

std::string draw_node(const timing::Shape::Node& node, const Box& box) {
  const std::vector<std::string> tasks(node.tasks().begin(), node.tasks().end());
  const std::string brief = tasks.size() > 2 ? tasks.front() + " … " + tasks.back() : join(tasks);
  return fmt::format(
      R"svg(<g transform="translate({},{})"><title>{}</title><rect class="node {}" width="{}" height="{}" rx="6"/><text class="name" x="10" y="{}">{}</text><text x="10" y="34">{}</text></g>)svg",
      box.left, box.top, escape_markup(tasks.empty() ? node.name() : join(tasks)),
      colour_class(node.activity()), kBoxWidth, kBoxHeight, tasks.empty() ? 25 : 18,
      fitted(node.name(), kNameSize), fitted(brief, kTasksSize));
}

std::string path_between(const Box& from, const Box& to) {
  const int from_y = from.top + kBoxHeight / 2;
  const int to_y = to.top + kBoxHeight / 2;
  if (from.left != to.left) {
    const int from_x = from.left + (to.left > from.left ? kBoxWidth : 0);
    const int to_x = to.left + (to.left > from.left ? 0 : kBoxWidth);
    // A skip passes above the boxes in between.
    const int lift = std::abs(to.left - from.left) > kColumnWidth ? 44 : 0;
    const int pull = to_x > from_x ? 50 : -50;
    return fmt::format("M{},{}C{},{} {},{} {},{}", from_x, from_y, from_x + pull, from_y - lift,
                       to_x - pull, to_y - lift, to_x, to_y);
  }
  if (to.top - from.top == kStageHeight) {
    return fmt::format("M{},{}V{}", from.left + kBoxWidth / 2, from.top + kBoxHeight, to.top);
  }
  const int bow = from.left - std::min(44, 14 + 6 * std::abs(to.top - from.top) / kStageHeight);
  return fmt::format("M{0},{1}C{2},{1} {2},{3} {0},{3}", from.left, from_y + 12, bow, to_y - 12);
}

}  // namespace

std::string draw_task_graph(const timing::Shape& shape) {
  const std::vector<Box> boxes = lay_out(shape);
  int bottom = kTop;
  for (const Box& box : boxes) bottom = std::max(bottom, box.top + kBoxHeight + 14);
  std::string svg =
      R"(<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" markerUnits="userSpaceOnUse" orient="auto"><path class="tip" d="M0,0L8,4L0,8z"/></marker>)";
  for (int stage = 0; stage < shape.pp(); ++stage) {
    svg += fmt::format(
        R"(<rect class="stage" x="{}" y="4" width="{}" height="{}" rx="10"/><text class="name" x="{}" y="27">stage {}</text>)",
        kLabelWidth - 40 + stage * kColumnWidth, kBoxWidth + 56, bottom - 4,
        kLabelWidth + stage * kColumnWidth, stage);
  }
  for (const timing::Shape::Edge& edge : shape.edges()) {
    svg += fmt::format(R"(<path class="edge{}" d="{}"><title>buffer {}, because {}</title></path>)",
                       edge.carries_data() ? "" : " order",
                       path_between(boxes[edge.from()], boxes[edge.to()]), edge.buffer(),
                       escape_markup(edge.reason()));
  }
  for (int id = 0; id < shape.nodes_size(); ++id) svg += draw_node(shape.nodes(id), boxes[id]);
  const int width = kLabelWidth + (shape.pp() - 1) * kColumnWidth + kBoxWidth + 20;
  return fmt::format(
      R"(<div class="scroll"><svg class="graph" viewBox="0 0 {0} {1}" width="{0}" style="min-width:{2}px">{3}</svg></div>)",
      width, bottom + 4, width * 3 / 4, svg);
}

}  // namespace sortie
