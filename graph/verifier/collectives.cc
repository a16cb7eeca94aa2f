// A collective runs beside the lane's other work, from its START until its DONE. Meanwhile nothing
// may write its input, or use its output.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <vector>

#include "graph/verifier/checks.h"
#include "proto/views.h"

namespace sortie::verifier {
namespace {

using plan::Instruction;
using plan::Storage;

// An instruction, and all the times at which it runs.
struct Place {
  const Instruction* instruction;
  int node;
  int index;
  Runs runs;

  std::pair<int, int> first() const { return {runs.first, index}; }
  std::pair<int, int> last() const { return {runs.last, index}; }
};

class CollectiveCheck {
 public:
  CollectiveCheck(const Subject& subject, int stage)
      : subject_(subject), graph_(subject.graph), layout_(subject.plan.stages(stage)) {
    for (const plan::Stage::Held& held : layout_.params()) offsets_[held.param()] = held.offset();

    for (const auto& [node, all] : subject.running[stage]) {
      const auto& instructions = graph_.nodes(node).instructions();
      for (int i = 0; i < instructions.size(); ++i) {
        const bool once = instructions[i].last_firing_only();
        if (once && !runs_instructions(graph_.nodes(node), subject.last_firing[node])) continue;
        places_.push_back({&instructions[i], node, i, once ? Runs{1, all.last, all.last} : all});
      }
    }
    std::ranges::sort(places_, {}, &Place::last);
  }

  void run() {
    std::map<int, const Place*> started;  // by the output
    for (const Place& place : places_) {
      const Instruction& instruction = *place.instruction;
      if (instruction.kind() == Instruction::START) {
        if (!started.emplace(instruction.outputs(0), &place).second) fail(place, "starts twice");
      } else if (instruction.kind() == Instruction::DONE) {
        const auto start = started.extract(instruction.outputs(0));
        if (!start || !are_alike(*start.mapped()->instruction, instruction)) {
          fail(place, "has a DONE without its START");
        }
        check_sum(place);
        check_pair(*start.mapped(), place);
      }
    }
    if (!started.empty()) fail(*started.begin()->second, "is never done");
    if (writing_.empty()) return;
    for (const Place& use : places_) {
      for (const int value : use.instruction->outputs()) {
        forbid(writing_, value, use, "writes its output");
        forbid(reading_, value, use, "writes its input");
      }
      for (const int value : use.instruction->inputs())
        forbid(writing_, value, use, "reads its output");
    }
  }

 private:
  using Memory = std::pair<int, int>;

  // A collective with other work between its two halves.
  struct Span {
    const Place* start;
    const Place* done;
    bool one_firing;
  };
  using Spans = std::multimap<Memory, Span>;

  // A parameter counts as the bucket that it lies in.
  Memory memory_of(int value) const {
    const Storage& storage = graph_.storages(subject_.storage_of(value));
    if (storage.has_bucket()) return {storage.region(), storage.bucket()};
    if (const auto held = offsets_.find(storage.has_param() ? storage.param() : -1);
        held != offsets_.end()) {
      const auto& buckets = layout_.buckets();
      const auto bucket = std::ranges::upper_bound(
          buckets, held->second, {}, [](const auto& one) { return one.offset() + one.elements(); });
      if (bucket != buckets.end() && bucket->offset() <= held->second) {
        return {storage.region(), static_cast<int>(bucket - buckets.begin())};
      }
    }
    return {-1, subject_.storage_of(value)};
  }

  static bool are_alike(const Instruction& start, const Instruction& done) {
    return start.collective() == done.collective() && start.ring() == done.ring() &&
           start.inputs(0) == done.inputs(0);
  }

  [[noreturn]] void fail(const Place& place, const std::string& cause) const {
    Instruction start = *place.instruction;
    start.set_kind(Instruction::START);
    subject_.fail(fmt::format("{}, in {}, {}.", subject_.collective_name(start),
                              subject_.node_name(place.node), cause));
  }

  // Else it would count some numbers twice, or leave a partial sum that looks whole.
  void check_sum(const Place& place) const {
    const Instruction& instruction = *place.instruction;
    const plan::Ring& ring = subject_.plan.rings(instruction.ring());
    Axes summed = axes_of(ring.axes());
    if (ring.stages_size() > 1) summed = summed | group::kPipeline;
    if (instruction.collective() == Instruction::ALL_GATHER) summed = {};
    const Axes before = axes_of(graph_.values(instruction.inputs(0)).partial());
    const Axes after = axes_of(graph_.values(instruction.outputs(0)).partial());
    if (!before.contains(summed) || after != before - summed) {
      fail(place, "does not sum along just those axes on which its input ceases to be partial");
    }
  }

  void check_pair(const Place& start, const Place& done) {
    const bool one_firing = start.node == done.node && start.runs.first == done.runs.first;
    const bool once = start.runs.count == 1 && done.runs.count == 1;
    const int output = start.instruction->outputs(0);
    // The arena is planned one firing at a time.
    if (!one_firing && (!once || !graph_.storages(subject_.storage_of(output)).has_bucket())) {
      fail(start, "is not done within its firing");
    }
    if (one_firing && done.index == start.index + 1) return;
    writing_.emplace(memory_of(output), Span{&start, &done, one_firing});
    reading_.emplace(memory_of(start.instruction->inputs(0)), Span{&start, &done, one_firing});
  }

  void forbid(const Spans& spans, int value, const Place& use, std::string_view what) const {
    for (auto [span, end] = spans.equal_range(memory_of(value)); span != end; ++span) {
      const auto [start, done, one_firing] = span->second;
      const bool between = one_firing ? use.node == start->node && use.index > start->index &&
                                            use.index < done->index
                                      : use.last() > start->last() && use.first() < done->last();
      if (!between) continue;
      fail(*start, fmt::format("is under way while instruction {} of {} {}", use.index,
                               subject_.node_name(use.node), what));
    }
  }

  const Subject& subject_;
  const plan::Graph& graph_;
  const plan::Stage& layout_;
  std::map<int, int64_t> offsets_;  // by parameter
  std::vector<Place> places_;       // by their last run
  Spans reading_;                   // by their input
  Spans writing_;                   // by their output
};

}  // namespace

void check_collectives(const Subject& subject) {
  for (int stage = 0; stage < subject.graph.lanes_size(); ++stage) {
    CollectiveCheck(subject, stage).run();
  }
}

}  // namespace sortie::verifier
