#include <fmt/core.h>

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "base/text.h"
#include "graph/print/print.h"
#include "graph/print/tables.h"
#include "graph/print/words.h"

namespace sortie {
namespace {

constexpr size_t kMostTasksInLabel = 4;

// In a label, Graphviz reads a backslash as an escape and "&" as the start of an entity.
std::string label(const std::vector<std::string>& lines) {
  std::vector<std::string> escaped;
  for (const std::string& line : lines) {
    std::string& text = escaped.emplace_back();
    for (const char letter : printable(line)) {
      if (letter == '"' || letter == '\\') text += '\\';
      text += letter;
      if (letter == '&') text += "amp;";
    }
  }
  return '"' + join(escaped, "\\n") + '"';
}

const char* outline(const plan::Node& node) {
  switch (node.type()) {
    case Task::SOURCE:
    case Task::SINK:
      return "ellipse";
    case Task::AMPLIFIER:
      return "hexagon";
    case Task::COND:
      return "diamond";
    default:
      return "box";
  }
}

// From the node that holds a tensor to each that delivers it.
std::string print_delays(const plan::Plan& plan, int id) {
  const plan::Graph& graph = plan.graphs(id);
  std::map<int, int> holders;                   // by line
  std::vector<std::pair<int, int>> deliveries;  // the line, and the node
  for (int node = 0; node < graph.nodes_size(); ++node) {
    for (const plan::Instruction& use : graph.nodes(node).instructions()) {
      if (use.kind() == plan::Instruction::HOLD) holders[use.index()] = node;
      if (use.kind() == plan::Instruction::DELIVER) deliveries.emplace_back(use.index(), node);
    }
  }
  std::set<std::string> edges;
  for (const auto& [line, node] : deliveries) {
    if (!holders.contains(line)) continue;
    edges.insert(fmt::format(
        "  g{0}n{1} -> g{0}n{2} [label=\"delay={3}\", style=dotted, constraint=false];\n", id,
        holders[line], node, plan.delay_lines(line).steps()));
  }
  return join({edges.begin(), edges.end()}, "");
}

std::string print_graph(const plan::Plan& plan, int id) {
  const plan::Graph& graph = plan.graphs(id);
  std::vector<std::string> stages(graph.lanes_size());
  for (int i = 0; i < graph.nodes_size(); ++i) {
    const plan::Node& node = graph.nodes(i);
    std::vector<std::string> lines{node.name(), describe_kind(node)};
    if (!node.tasks().empty()) {
      lines.push_back(
          list_tasks(plan, {node.tasks().begin(), node.tasks().end()}, kMostTasksInLabel));
    }
    stages[node.stage()] +=
        fmt::format("    g{}n{} [shape={}, label={}];\n", id, i, outline(node), label(lines));
  }
  std::string text;
  for (int stage = 0; stage < graph.lanes_size(); ++stage) {
    text += fmt::format("  subgraph cluster_g{}s{} {{\n    label={};\n{}  }}\n", id, stage,
                        label({fmt::format("{}: stage {}", graph.name(), stage)}), stages[stage]);
  }
  for (const plan::Edge& edge : graph.edges()) {
    const char* style = edge.has_ring() ? "bold" : edge.cargo().empty() ? "dashed" : "solid";
    text += fmt::format("  g{0}n{1} -> g{0}n{2} [label=\"buffer={3}\", style={4}, tooltip={5}];\n",
                        id, edge.from(), edge.to(), edge.buffer(), style,
                        label({"because " + edge.reason()}));
  }
  return text + print_delays(plan, id);
}

}  // namespace

std::string plan_to_dot(const plan::Plan& plan) {
  std::string text = "digraph plan {\n";
  for (int graph = 0; graph < plan.graphs_size(); ++graph) text += print_graph(plan, graph);
  return text + tables_to_dot(plan) + "}\n";
}

}  // namespace sortie
