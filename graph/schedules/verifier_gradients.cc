#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "graph/schedules/verifier_checks.h"

namespace sortie::verifier {
namespace {

using Instruction = plan::Instruction;

// A place on a lane: the entry, then the instruction within it.
using Moment = std::pair<int, int>;

// How often something happens in a step, and when for the last time.
struct Occurrences {
  int64_t count = 0;
  Moment last{-1, -1};

  void add(int64_t times, Moment moment) {
    if (times == 0) return;
    count += times;
    last = std::max(last, moment);
  }
};

class StageGradients {
 public:
  StageGradients(const Subject& subject, int stage)
      : subject_(subject),
        stage_(stage),
        layout_(subject.plan.stages(stage)),
        reductions_(layout_.buckets_size()) {
    std::map<int, Occurrences> runs_by_node;
    const plan::Lane& lane = subject.graph.lanes(stage);
    for (int i = 0; i < lane.order_size(); ++i) {
      const plan::Lane::Entry& entry = lane.order(i);
      if (entry.kind() == plan::Lane::Entry::FIRE &&
          runs_instructions(subject.graph.nodes(entry.id()), entry.index())) {
        runs_by_node[entry.id()].add(1, {i, 0});
      }
    }
    for (const auto& [node, occurrences] : runs_by_node) {
      record(subject.graph.nodes(node), occurrences);
    }
  }

  void check() const {
    if (!subject_.graph.training()) {
      const bool reduces = std::ranges::any_of(reductions_, &Occurrences::count);
      if (reduces || update_.count > 0 || !writes_.empty()) fail("trains, in a graph that may not");
      return;
    }
    for (int bucket = 0; bucket < layout_.buckets_size(); ++bucket) check_bucket(bucket);
    for (const plan::Stage::Held& held : layout_.params()) {
      if (subject_.plan.params(held.param()).trained()) check_param(held);
    }
  }

 private:
  void record(const plan::Node& node, const Occurrences& firings) {
    for (int i = 0; i < node.instructions_size(); ++i) {
      const Instruction& instruction = node.instructions(i);
      const Moment moment{firings.last.first, i};
      if (instruction.kind() == Instruction::UPDATE) update_.add(firings.count, moment);
      if (instruction.kind() == Instruction::GATHER_TOTALS) gather_.add(firings.count, moment);
      if (instruction.kind() == Instruction::REDUCE_BUCKET &&
          runs(instruction, node, node.firings() - 1)) {
        reductions_[instruction.index()].add(1, moment);
      }
      for (const int value : instruction.outputs()) {
        const plan::Storage& storage = subject_.graph.storages(subject_.storage_of(value));
        if (storage.region() == plan::Storage::GRADIENTS) {
          writes_[storage.param()].add(firings.count, moment);
        }
      }
    }
  }

  [[noreturn]] void fail(const std::string& cause) const {
    subject_.fail(fmt::format("stage {} {}.", stage_, cause));
  }

  void check_bucket(int bucket) const {
    const Occurrences& reduction = reductions_[bucket];
    if (reduction.count != 1) {
      fail(fmt::format("reduces bucket {} {} in a step", bucket, counted(reduction.count, "time")));
    }
    if (reduction.last > gather_.last) {
      fail(fmt::format("has no GATHER_TOTALS after it starts bucket {}", bucket));
    }
  }

  void check_param(const plan::Stage::Held& held) const {
    const plan::Param& param = subject_.plan.params(held.param());
    const std::string name = quote(param.name());
    if (gather_.count != 1 || update_.count != 1 || update_.last < gather_.last) {
      fail(fmt::format("trains {}, but does not run GATHER_TOTALS and then UPDATE once", name));
    }
    const auto writes = writes_.find(held.param());
    const Moment complete = writes == writes_.end() ? Occurrences().last : writes->second.last;
    const int64_t end = held.offset() + largest_shard(param, subject_.plan);
    int buckets = 0;
    for (int index = 0; index < layout_.buckets_size(); ++index) {
      const plan::Stage::Bucket& bucket = layout_.buckets(index);
      const int64_t bucket_end = bucket.offset() + bucket.elements();
      if (end <= bucket.offset() || bucket_end <= held.offset()) continue;
      ++buckets;
      if (held.offset() < bucket.offset() || end > bucket_end) {
        fail(fmt::format("has only a part of {} in bucket {}", name, index));
      }
      if (!joins_all_copies(subject_.plan.rings(bucket.ring()), param)) {
        fail(fmt::format("reduces {} over other ranks than those that share it", name));
      }
      if (reductions_[index].last < complete) {
        fail(fmt::format("reduces bucket {} before the gradient of {} is complete", index, name));
      }
    }
    const bool shared = subject_.plan.mesh().dp() > 1 || param.stages_size() > 1;
    if (shared && buckets != 1 && end > held.offset()) {
      fail(fmt::format("has {}, which other ranks share, in {}", name, counted(buckets, "bucket")));
    }
    if (gather_.last < complete) {
      fail(fmt::format("runs GATHER_TOTALS before the gradient of {} is complete", name));
    }
  }

  bool joins_all_copies(const plan::Ring& ring, const plan::Param& param) const {
    const Mesh& mesh = subject_.plan.mesh();
    return (ring.spans_dp() || mesh.dp() == 1) && (!ring.spans_mp() || mesh.mp() == 1) &&
           std::is_permutation(ring.stages().begin(), ring.stages().end(), param.stages().begin(),
                               param.stages().end());
  }

  const Subject& subject_;
  int stage_;
  const plan::Stage& layout_;
  std::map<int, Occurrences> writes_;    // by parameter
  std::vector<Occurrences> reductions_;  // by bucket
  Occurrences gather_;
  Occurrences update_;
};

}  // namespace

void check_gradients(const Subject& subject) {
  for (int stage = 0; stage < subject.graph.lanes_size(); ++stage) {
    StageGradients(subject, stage).check();
  }
}

}  // namespace sortie::verifier
