#include <algorithm>
#include <map>
#include <set>

#include "graph/passes/plan_passes.h"
#include "proto/views.h"

namespace sortie {
namespace {

using plan::Storage;
using Entry = plan::Lane::Entry;

bool outlives_firing(const Storage& storage) {
  return storage.region() == Storage::SLOTS || storage.region() == Storage::STATE;
}

template <typename Visit>
void for_each_storage(const plan::Graph& graph, const plan::Instruction& instruction, Visit visit) {
  for (const int value : instruction.inputs()) visit(graph.values(value).storage());
  for (const int value : instruction.outputs()) visit(graph.values(value).storage());
}

void size_storages(const plan::Plan& plan, plan::Graph& graph) {
  for (const plan::Value& value : graph.values()) {
    Storage& storage = *graph.mutable_storages(value.storage());
    const bool in_arena = storage.region() == Storage::SCRATCH || outlives_firing(storage);
    const int64_t bytes = round_up(bytes_of(plan, value), in_arena ? kAlignment : 1);
    storage.set_bytes(std::max(storage.bytes(), bytes));
  }
}

// A storage needs a slot for every token from the oldest that is still read to the newest written.
void count_slots(plan::Graph& graph) {
  std::vector<std::set<int>> touched(graph.nodes_size());
  for (int node = 0; node < graph.nodes_size(); ++node) {
    for (const plan::Instruction& instruction : graph.nodes(node).instructions()) {
      for_each_storage(graph, instruction, [&](int id) {
        if (graph.storages(id).region() == Storage::SLOTS) touched[node].insert(id);
      });
    }
  }
  const auto need = [&](int id, int slots) {
    graph.mutable_storages(id)->set_slots(std::max(graph.storages(id).slots(), slots));
  };
  std::vector<int> newest(graph.storages_size());
  const auto fire = [&](int node_id, int firing) {
    const plan::Node& node = graph.nodes(node_id);
    for (const int id : touched[node_id]) {
      if (graph.storages(id).has_writer() && graph.storages(id).writer() == node_id) {
        newest[id] = firing / node.send_down_per_steps();
      } else {
        need(id, newest[id] - firing / node.reply_up_per_steps() + 1);
      }
    }
  };
  for (const plan::Lane& lane : graph.lanes()) {
    for (const Entry& entry : lane.order()) {
      if (entry.kind() == Entry::FIRE) {
        fire(entry.id(), entry.index());
        continue;
      }
      for (const plan::Edge::Cargo& cargo : graph.edges(entry.id()).cargo()) {
        const int source = graph.values(cargo.source()).storage();
        if (entry.kind() == Entry::SEND) {
          need(source, newest[source] - entry.index() + 1);
        } else {
          newest[graph.values(cargo.target()).storage()] = entry.index();
        }
      }
    }
  }
  // A credit is a real slot at both ends. A sender that has one thus never waits for an old send.
  for (const plan::Edge& edge : graph.edges()) {
    const plan::Node& producer = graph.nodes(edge.from());
    const int slots = std::min(edge.buffer(), producer.firings() / producer.send_down_per_steps());
    for (const plan::Edge::Cargo& cargo : edge.cargo()) {
      need(graph.values(cargo.source()).storage(), slots);
      need(graph.values(cargo.target()).storage(), slots);
    }
  }
}

// Gives each temporary the lowest free place from `base` on, which is also the likeliest to be in
// cache. Returns where the node's scratch ends.
int64_t pack_scratch(plan::Graph& graph, const plan::Node& node, int64_t base) {
  std::map<int, int> last_use;
  for (int i = 0; i < node.instructions_size(); ++i) {
    for_each_storage(graph, node.instructions(i), [&](int id) {
      if (graph.storages(id).region() == Storage::SCRATCH) last_use[id] = i;
    });
  }
  std::map<int64_t, int> live;  // by offset
  std::set<int> placed;
  int64_t end = base;
  for (int i = 0; i < node.instructions_size(); ++i) {
    for_each_storage(graph, node.instructions(i), [&](int id) {
      if (!last_use.contains(id) || !placed.insert(id).second) return;
      Storage& storage = *graph.mutable_storages(id);
      int64_t offset = base;
      for (const auto& [taken, other] : live) {
        if (offset + storage.bytes() <= taken) break;
        offset = taken + graph.storages(other).bytes();
      }
      storage.set_offset(offset);
      live[offset] = id;
      end = std::max(end, offset + storage.bytes());
    });
    std::erase_if(live, [&](const auto& entry) { return last_use[entry.second] == i; });
  }
  return end;
}

}  // namespace

int64_t bytes_of(const plan::Plan& plan, const plan::Value& value) {
  const Shape shape = with_rows(shard_of(value, plan.mesh().mp(), 0).local(), plan.max_rows());
  return shape.elements() * static_cast<int64_t>(size_of(dtype_of(value.dtype())));
}

void plan_memory(plan::Plan& plan) {
  plan::Graph& graph = *plan.mutable_graphs()->rbegin();
  size_storages(plan, graph);
  count_slots(graph);
  std::vector<int64_t> slots_end(graph.lanes_size());
  for (Storage& storage : *graph.mutable_storages()) {
    if (!outlives_firing(storage)) continue;
    storage.set_offset(slots_end[storage.stage()]);
    slots_end[storage.stage()] += storage.bytes() * storage.slots();
  }
  // A stage's firings never overlap, so its nodes share one scratch area.
  for (const plan::Node& node : graph.nodes()) {
    plan::Lane& lane = *graph.mutable_lanes(node.stage());
    lane.set_arena_bytes(
        std::max(lane.arena_bytes(), pack_scratch(graph, node, slots_end[node.stage()])));
  }
}

}  // namespace sortie
