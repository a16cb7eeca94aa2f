#include <algorithm>
#include <map>
#include <set>

#include "graph/passes/plan_passes.h"
#include "proto/views.h"

namespace sortie {
namespace {

using plan::Instruction;

// More buckets start the reduction sooner; smaller ones waste it on latency.
constexpr int64_t kBucketsPerStage = 8;
constexpr int64_t kLeastBucketElements = 1 << 16;
constexpr int64_t kMostBucketElements = 6 << 20;
constexpr int64_t kAlignedElements = kAlignment / sizeof(float);

// Instruction `index` of a node's last firing, at `entry` of its lane.
struct Moment {
  int entry = -1;
  int node = 0;
  int index = 0;
};

struct Reduction {
  Moment before;
  int bucket = 0;
  int ring = 0;
};

class StageLayout {
 public:
  StageLayout(plan::Plan& plan, int stage)
      : plan_(plan), graph_(*plan.mutable_graphs(0)), stage_(stage), layout_(*plan.add_stages()) {
    find_moments();
  }

  void lay_out(const std::vector<int>& params) {
    std::vector<int> own;
    std::map<std::vector<int>, std::vector<int>> tied;  // by their stages, so all agree on an order
    std::vector<int> untrained;
    for (const int id : params) {
      const auto& stages = plan_.params(id).stages();
      if (!plan_.params(id).trained()) {
        untrained.push_back(id);
      } else {
        (stages.size() == 1 ? own : tied[{stages.begin(), stages.end()}]).push_back(id);
      }
    }
    place_own(own);
    for (const auto& [stages, group] : tied) {
      const int64_t begin = layout_.elements();
      for (const int id : group) place(id);
      if (!plan_.has_tables()) add_bucket(begin, dp_ring(plan_, stages), update_);
    }
    layout_.set_trained_elements(layout_.elements());
    for (const int id : untrained) place(id);
    insert_reductions();
    if (plan_.mesh().sharding() > 1 && !layout_.buckets().empty()) add_gather_weights();
  }

 private:
  void find_moments() {
    const auto& order = graph_.lanes(stage_).order();
    std::vector<int> fired(graph_.nodes_size());
    for (int at = 0; at < order.size(); ++at) {
      if (order[at].kind() != plan::Lane::Entry::FIRE) continue;
      const plan::Node& node = graph_.nodes(order[at].id());
      if (++fired[order[at].id()] < node.firings()) continue;
      if (node.role() == plan::Node::OPTIMIZE) update_ = {at, order[at].id(), 0};
      for (int i = 0; i < node.instructions_size(); ++i) {
        if (!node.instructions(i).weight_gradient()) continue;
        const plan::Value& gradient = graph_.values(node.instructions(i).outputs(0));
        completed_[graph_.storages(gradient.storage()).param()] = {at, order[at].id(), i + 1};
      }
    }
  }

  int64_t room_for(int id) const {
    const Shard largest = shard_of(plan_.params(id), plan_.mesh().mp(), 0);
    return round_up(largest.local().elements(), kAlignedElements);
  }

  void place(int id) {
    plan::Stage::Held& held = *layout_.add_params();
    held.set_param(id);
    held.set_offset(layout_.elements());
    layout_.set_elements(layout_.elements() + room_for(id));
  }

  // In the order of completion, so that a bucket is contiguous and starts during the last backward.
  void place_own(std::vector<int> params) {
    std::ranges::sort(params, {}, [&](int id) {
      return std::pair(completed_.at(id).entry, completed_.at(id).index);
    });
    int64_t total = 0;
    for (const int id : params) total += room_for(id);
    const int64_t target =
        std::clamp(total / kBucketsPerStage, kLeastBucketElements, kMostBucketElements);
    int64_t begin = 0;
    for (const int id : params) {
      place(id);
      if (plan_.has_tables()) continue;  // they sum the gradients
      if (layout_.elements() - begin < target && id != params.back()) continue;
      add_bucket(begin, dp_ring(plan_, {stage_}), completed_.at(id));
      begin = layout_.elements();
    }
  }

  // Under sharding, a bucket is first scattered, and then each part is summed over `ring`. That sum
  // starts only with the update, so that backward never waits for the scatter.
  void add_bucket(int64_t begin, std::optional<int> ring, const Moment& before) {
    const std::optional<int> scatter = sharding_ring(plan_, stage_);
    if (!ring && !scatter) return;
    const int index = layout_.buckets_size();
    plan::Stage::Bucket& bucket = *layout_.add_buckets();
    bucket.set_offset(begin);
    bucket.set_elements(
        round_up(layout_.elements() - begin, plan_.mesh().sharding() * kAlignedElements));
    layout_.set_elements(begin + bucket.elements());
    if (scatter) {
      bucket.set_sharding_ring(*scatter);
      reductions_.push_back({before, index, *scatter});
    }
    if (ring) {
      bucket.set_ring(*ring);
      (scatter ? sums_of_parts_ : reductions_)
          .push_back({scatter ? update_ : before, index, *ring});
    }
  }

  void add_gather_weights() {
    Instruction& gather = *graph_.mutable_nodes(update_.node)->add_instructions();
    gather.set_kind(Instruction::GATHER_WEIGHTS);
    gather.set_ring(layout_.buckets(0).sharding_ring());
  }

  // Last first, so that the earlier moments' indices stay right.
  void insert_reductions() {
    reductions_.insert(reductions_.end(), sums_of_parts_.begin(), sums_of_parts_.end());
    for (auto reduction = reductions_.rbegin(); reduction != reductions_.rend(); ++reduction) {
      auto& instructions = *graph_.mutable_nodes(reduction->before.node)->mutable_instructions();
      Instruction& reduce = *instructions.Add();
      reduce.set_kind(Instruction::REDUCE_BUCKET);
      reduce.set_index(reduction->bucket);
      reduce.set_ring(reduction->ring);
      std::rotate(instructions.pointer_begin() + reduction->before.index,
                  instructions.pointer_end() - 1, instructions.pointer_end());
    }
  }

  plan::Plan& plan_;
  plan::Graph& graph_;
  int stage_;
  plan::Stage& layout_;
  std::map<int, Moment> completed_;  // by parameter: just after the last writer of its gradient
  Moment update_;
  std::vector<Reduction> reductions_;
  std::vector<Reduction> sums_of_parts_;
};

}  // namespace

void find_holders(plan::Plan& plan) {
  std::vector<std::set<int>> stages(plan.params_size());
  for (const plan::Graph& graph : plan.graphs()) {
    for (const plan::Storage& storage : graph.storages()) {
      if (!storage.has_param()) continue;
      stages[storage.param()].insert(storage.stage());
      if (storage.region() == plan::Storage::GRADIENTS) {
        plan.mutable_params(storage.param())->set_trained(true);
      }
    }
  }
  for (int id = 0; id < plan.params_size(); ++id) {
    if (stages[id].empty()) stages[id].insert(0);  // unused, but it is saved with the rest
    plan.mutable_params(id)->mutable_stages()->Assign(stages[id].begin(), stages[id].end());
  }
}

void lay_out_parameters(plan::Plan& plan) {
  std::vector<std::vector<int>> held(plan.mesh().pp());
  for (int id = 0; id < plan.params_size(); ++id) {
    if (plan.params(id).by_rows()) continue;
    for (const int stage : plan.params(id).stages()) held[stage].push_back(id);
  }
  for (int stage = 0; stage < std::ssize(held); ++stage) {
    StageLayout(plan, stage).lay_out(held[stage]);
  }
}

}  // namespace sortie
