#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>

#include "graph/passes/build.h"
#include "graph/schedules/simulator.h"
#include "proto/bytes.h"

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
    const int64_t bytes = round_up(most_bytes(plan, value), in_arena ? kAlignment : 1);
    storage.set_bytes(std::max(storage.bytes(), bytes));
  }
}

// Where each firing, send and receive is in its lane.
class Places {
 public:
  using Key = std::tuple<Entry::Kind, int, int>;

  // A node or an edge, as it writes or reads tokens.
  struct Party {
    Entry::Kind kind = Entry::FIRE;
    int id = 0;
    int per_token = 1;

    Key key() const { return {kind, id, per_token}; }
  };

  explicit Places(const plan::Graph& graph) {
    for (auto& by_id : places_) by_id.resize(std::max(graph.nodes_size(), graph.edges_size()));
    for (const plan::Lane& lane : graph.lanes()) {
      for (int at = 0; at < lane.order_size(); ++at) {
        const Entry& entry = lane.order(at);
        std::vector<int>& places = places_[entry.kind()][entry.id()];
        if (entry.index() >= std::ssize(places)) places.resize(entry.index() + 1);
        places[entry.index()] = at;
      }
    }
  }

  // Enough slots for the writer never to overwrite what the reader still needs.
  int slots_between(const Party& writer, const Party& reader) {
    const auto [known, fresh] = slots_.try_emplace({writer.key(), reader.key()});
    if (!fresh) return known->second;
    const std::vector<int>& writes = places_[writer.kind][writer.id];
    const std::vector<int>& reads = places_[reader.kind][reader.id];
    std::vector<Lifetime> tokens(writes.size() / writer.per_token);
    for (size_t token = 0; token < tokens.size(); ++token) {
      tokens[token] = {writes[token * writer.per_token],
                       reads.at((token + 1) * reader.per_token - 1)};
    }
    return known->second = slots_for(tokens);
  }

 private:
  std::array<std::vector<std::vector<int>>, Entry::Kind_ARRAYSIZE>
      places_;  // by kind, id and index
  std::map<std::pair<Key, Key>, int> slots_;
};

void count_slots(plan::Graph& graph) {
  const auto need = [&](int id, int slots) {
    graph.mutable_storages(id)->set_slots(std::max(graph.storages(id).slots(), slots));
  };
  std::vector<Places::Party> writers(graph.storages_size());
  for (int id = 0; id < graph.storages_size(); ++id) {
    const int node = graph.storages(id).writer();
    writers[id] = {Entry::FIRE, node, graph.nodes(node).send_down_per_steps()};
  }
  for (int id = 0; id < graph.edges_size(); ++id) {
    if (!graph.edges(id).has_ring()) continue;
    for (const plan::Edge::Cargo& cargo : graph.edges(id).cargo()) {
      writers[graph.values(cargo.target()).storage()] = {Entry::RECEIVE, id};
    }
  }
  Places places(graph);
  const auto read = [&](int id, const Places::Party& reader) {
    const bool own = writers[id].kind == reader.kind && writers[id].id == reader.id;
    if (own || graph.storages(id).region() != Storage::SLOTS) return;
    need(id, places.slots_between(writers[id], reader));
  };
  for (int node = 0; node < graph.nodes_size(); ++node) {
    const Places::Party reader{Entry::FIRE, node, graph.nodes(node).reply_up_per_steps()};
    for (const plan::Instruction& instruction : graph.nodes(node).instructions()) {
      for_each_storage(graph, instruction, [&](int id) { read(id, reader); });
    }
  }
  for (int id = 0; id < graph.edges_size(); ++id) {
    if (!graph.edges(id).has_ring()) continue;
    for (const plan::Edge::Cargo& cargo : graph.edges(id).cargo()) {
      read(graph.values(cargo.source()).storage(), {Entry::SEND, id});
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

// Where `next` starts on each stage. Graphs take turns in one arena, but state lasts
// through the others' turns, so a stage that has any keeps them apart.
std::vector<int64_t> arena_starts(const plan::Plan& plan, const plan::Graph& next) {
  std::set<int> with_state;
  for (const plan::Graph& graph : plan.graphs()) {
    for (const Storage& storage : graph.storages()) {
      if (storage.region() == Storage::STATE) with_state.insert(storage.stage());
    }
    if (&graph == &next) break;
  }
  std::vector<int64_t> starts(plan.mesh().pp());
  for (const plan::Graph& graph : plan.graphs()) {
    for (const int stage : with_state) {
      starts[stage] = std::max(starts[stage], graph.lanes(stage).arena_bytes());
    }
  }
  return starts;
}

}  // namespace

// Gives every storage its size, its slots and its place in the arena.
void plan_memory(Build& build, GraphDraft& draft) {
  const plan::Plan& plan = build.plan;
  plan::Graph& graph = build.planned(draft);
  size_storages(plan, graph);
  count_slots(graph);
  std::vector<int64_t> slots_end = arena_starts(plan, graph);
  for (Storage& storage : *graph.mutable_storages()) {
    if (!outlives_firing(storage)) continue;
    storage.set_offset(slots_end[storage.stage()]);
    slots_end[storage.stage()] += storage.bytes() * storage.slots();
  }
  // A stage's firings never overlap, so its nodes share one scratch area. But a W that fills a
  // bubble may pause for another firing, so the Ws share a second one.
  std::vector<int64_t> bases = slots_end;
  for (const bool fillers : {false, true}) {
    for (const plan::Node& node : graph.nodes()) {
      if (fillers != (plan.fill_bubbles() && node.role() == plan::Node::WEIGHT)) continue;
      plan::Lane& lane = *graph.mutable_lanes(node.stage());
      lane.set_arena_bytes(
          std::max(lane.arena_bytes(), pack_scratch(graph, node, bases[node.stage()])));
    }
    std::ranges::transform(graph.lanes(), bases.begin(), &plan::Lane::arena_bytes);
  }
}

}  // namespace sortie
