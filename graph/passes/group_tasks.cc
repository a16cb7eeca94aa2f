#include <algorithm>

#include "graph/passes/build.h"

namespace sortie {

// The forward nodes, producers first. Neighbouring compute tasks of a chunk share one.
void group_tasks(Build& /*build*/, GraphDraft& graph) {
  const ir::Program& program = graph.program;
  std::vector<std::vector<int>> linked_from(program.tasks.size());
  for (const ir::Link& link : program.links) linked_from[link.to].push_back(link.from);

  std::vector<ir::Node>& nodes = graph.nodes.forward;
  std::vector<size_t> node_of(program.tasks.size());
  const auto joins_last_node = [&](int id) {
    if (nodes.empty()) return false;
    const ir::Task& task = program.tasks[id];
    const ir::Task& last = program.tasks[nodes.back().tasks.back()];
    // An edge that the job asks for must exist, so its ends stay apart.
    const bool linked = std::ranges::any_of(
        linked_from[id], [&](int from) { return node_of[from] + 1 == nodes.size(); });
    return task.type == ir::TaskType::kCompute && last.type == task.type &&
           last.chunk == task.chunk && last.firings == task.firings && !linked;
  };
  for (const int id : program.order) {
    if (!joins_last_node(id)) nodes.emplace_back();
    const std::vector<ir::Op>& ops = program.tasks[id].ops;
    nodes.back().tasks.push_back(id);
    nodes.back().ops.insert(nodes.back().ops.end(), ops.begin(), ops.end());
    node_of[id] = nodes.size() - 1;
  }
}

}  // namespace sortie
