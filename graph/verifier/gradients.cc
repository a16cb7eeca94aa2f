#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "graph/verifier/checks.h"
#include "proto/sparse.h"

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
        sums_(layout_.buckets_size()),
        scatters_(layout_.buckets_size()) {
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
      const bool reduces = std::ranges::any_of(sums_, &Occurrences::count) ||
                           std::ranges::any_of(scatters_, &Occurrences::count);
      if (reduces || update_.count > 0 || !writes_.empty()) fail("trains, in a graph that may not");
      return;
    }
    for (int bucket = 0; bucket < layout_.buckets_size(); ++bucket) check_bucket(bucket);
    for (const plan::Stage::Held& held : layout_.params()) {
      if (subject_.plan.params(held.param()).trained()) check_param(held);
    }
    for (const int table : tables_of(subject_.plan, stage_)) check_table(table);
    if (!subject_.plan.has_tables()) return;
    // The push comes just before GATHER_TOTALS, and takes sparse parameters' rows too.
    for (const auto& written : writes_) check_update(written.first);
  }

 private:
  void record(const plan::Node& node, const Occurrences& firings) {
    for (int i = 0; i < node.instructions_size(); ++i) {
      const Instruction& instruction = node.instructions(i);
      const Moment moment{firings.last.first, i};
      if (instruction.kind() == Instruction::UPDATE) update_.add(firings.count, moment);
      if (instruction.kind() == Instruction::GATHER_TOTALS) gather_.add(firings.count, moment);
      if (instruction.kind() == Instruction::GATHER_WEIGHTS && instruction.has_ring() &&
          joins_shards(subject_.plan.rings(instruction.ring()))) {
        gather_weights_.add(firings.count, moment);
      }
      if (instruction.kind() == Instruction::REDUCE_BUCKET &&
          runs_instructions(node, node.firings() - 1)) {
        const plan::Stage::Bucket& bucket = layout_.buckets(instruction.index());
        const bool scatters =
            bucket.has_sharding_ring() && instruction.ring() == bucket.sharding_ring();
        (scatters ? scatters_ : sums_)[instruction.index()].add(1, moment);
      }
      if (instruction.kind() == Instruction::EXCHANGE_ROWS &&
          joins_all_tables(subject_.plan.rings(instruction.ring()),
                           subject_.plan.params(instruction.index()))) {
        exchanges_[instruction.index()].add(firings.count, moment);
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

  void check_bucket(int index) const {
    const plan::Stage::Bucket& bucket = layout_.buckets(index);
    if (bucket.has_ring()) check_reduction(index, sums_[index]);
    const int sharding = subject_.plan.mesh().sharding();
    if (sharding == 1 && !bucket.has_sharding_ring()) return;
    if (!bucket.has_sharding_ring() || !joins_shards(subject_.plan.rings(bucket.sharding_ring())) ||
        bucket.offset() % sharding != 0 || bucket.elements() % sharding != 0) {
      fail(fmt::format("does not scatter bucket {} in equal parts along sharding", index));
    }
    check_reduction(index, scatters_[index]);
    if (bucket.has_ring() && sums_[index].last < scatters_[index].last) {
      fail(fmt::format("sums its part of bucket {} before the scatter that makes it", index));
    }
    if (gather_weights_.count != 1 || gather_weights_.last < update_.last) {
      fail("does not run GATHER_WEIGHTS along sharding once, after the update");
    }
  }

  void check_reduction(int bucket, const Occurrences& reduction) const {
    if (reduction.count != 1) {
      fail(fmt::format("reduces bucket {} {} in a step", bucket, counted(reduction.count, "time")));
    }
    if (reduction.last > gather_.last) {
      fail(fmt::format("has no GATHER_TOTALS after it starts bucket {}", bucket));
    }
  }

  static Occurrences of(const std::map<int, Occurrences>& by_param, int param) {
    const auto found = by_param.find(param);
    return found == by_param.end() ? Occurrences() : found->second;
  }

  // Returns when the gradient is complete on this rank.
  Moment check_update(int param) const {
    const std::string name = quote(subject_.plan.params(param).name());
    if (gather_.count != 1 || update_.count != 1 || update_.last < gather_.last) {
      fail(fmt::format("trains {}, but does not run GATHER_TOTALS and then UPDATE once", name));
    }
    const Moment complete = of(writes_, param).last;
    if (gather_.last < complete) {
      fail(fmt::format("runs GATHER_TOTALS before the gradient of {} is complete", name));
    }
    return complete;
  }

  void check_table(int id) const {
    const plan::Param& table = subject_.plan.params(id);
    const Moment complete = check_update(id);
    if (copies_of(subject_.plan, table) == 1) return;
    const Occurrences exchange = of(exchanges_, id);
    if (exchange.count != 1 || exchange.last < complete || gather_.last < exchange.last) {
      fail(
          fmt::format("does not exchange the rows of {} once with all its copies, after its last "
                      "gradient and before GATHER_TOTALS",
                      quote(table.name())));
    }
  }

  void check_param(const plan::Stage::Held& held) const {
    const plan::Param& param = subject_.plan.params(held.param());
    const std::string name = quote(param.name());
    const Moment complete = check_update(held.param());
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
      if (!joins_all_copies(bucket, param)) {
        fail(fmt::format("reduces {} over other ranks than those that share it", name));
      }
      if ((bucket.has_sharding_ring() ? scatters_ : sums_)[index].last < complete) {
        fail(fmt::format("reduces bucket {} before the gradient of {} is complete", index, name));
      }
    }
    const Mesh& mesh = subject_.plan.mesh();
    const bool shared = mesh.dp() > 1 || mesh.sharding() > 1 || param.stages_size() > 1;
    if (shared && !subject_.plan.has_tables() && buckets != 1 && end > held.offset()) {
      fail(fmt::format("has {}, which other ranks share, in {}", name, counted(buckets, "bucket")));
    }
  }

  bool joins_all_tables(const plan::Ring& ring, const plan::Param& table) const {
    const Mesh& mesh = subject_.plan.mesh();
    return (ring.spans_dp() || mesh.dp() == 1) && (ring.spans_sharding() || mesh.sharding() == 1) &&
           !ring.spans_mp() && std::ranges::is_permutation(ring.stages(), table.stages());
  }

  static bool joins_shards(const plan::Ring& ring) {
    return ring.spans_sharding() && !ring.spans_dp() && !ring.spans_mp() && ring.stages_size() == 1;
  }

  // Along sharding, ranks have different parts.
  bool joins_all_copies(const plan::Stage::Bucket& bucket, const plan::Param& param) const {
    const Mesh& mesh = subject_.plan.mesh();
    if (!bucket.has_ring()) return mesh.dp() == 1 && param.stages_size() == 1;
    const plan::Ring& ring = subject_.plan.rings(bucket.ring());
    return (ring.spans_dp() || mesh.dp() == 1) && !ring.spans_sharding() &&
           (!ring.spans_mp() || mesh.mp() == 1) &&
           std::is_permutation(ring.stages().begin(), ring.stages().end(), param.stages().begin(),
                               param.stages().end());
  }

  const Subject& subject_;
  int stage_;
  const plan::Stage& layout_;
  std::map<int, Occurrences> writes_;  // by parameter
  std::map<int, Occurrences> exchanges_;
  std::vector<Occurrences> sums_;  // by bucket
  std::vector<Occurrences> scatters_;
  Occurrences gather_weights_;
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
