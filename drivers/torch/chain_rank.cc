#include "drivers/torch/chain_rank.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/totals.h"
#include "carrier/job/pass_log.h"
#include "graph/print/print.h"
#include "proto/views.h"
#include "runtime/update_rule.h"

namespace sortie {
namespace {

using plan::Instruction;

constexpr int kTrainingGraph = 0;
constexpr int kEvaluationGraph = 1;

// The owner has the weights, so a rank allocates only the gradients that it sums.
void disown_weights(plan::Plan& plan) {
  for (plan::Stage& stage : *plan.mutable_stages()) {
    stage.clear_params();
    stage.clear_elements();
  }
}

// The one edge with cargo that ends at the site's node, or that starts there.
int cargo_edge(const ActionSite& site, bool incoming) {
  const auto& edges = site.graph.edges();
  const auto found = std::ranges::find_if(edges, [&](const plan::Edge& edge) {
    return !edge.cargo().empty() &&
           &site.graph.nodes(incoming ? edge.to() : edge.from()) == &site.node;
  });
  return static_cast<int>(found - edges.begin());
}

// The instruction as in any job, once the owner has prepared what it reads.
Action after_owner(const ActionSite& site, std::function<void()> prepare) {
  return [prepare = std::move(prepare), act = make_action(site),
          started = false](ActionCall& call) mutable {
    if (!started) prepare();
    started = !act(call);
    return !started;
  };
}

}  // namespace

ChainRank::ChainRank(World& world, const JobSource& source, const std::vector<ChainChunk>& chunks,
                     ChainSizes sizes, CarrierSetup setup, const Hardware& hardware,
                     const CheckpointPolicy& policy, int64_t steps_done)
    : world_(world),
      policy_(policy),
      sizes_(std::move(sizes)),
      setup_(std::move(setup)),
      prepared_{.job = source.job,
                .plan = build_chain_plan(source.job, source.map, chunks, sizes_, pass_log())} {
  plan::Plan& plan = prepared_.plan;
  const int rank = world.rank();
  const auto& held = plan.stages(mesh_of(plan).coordinates_of(rank).stage()).params();
  shared_.assign(held.begin(), held.end());
  disown_weights(plan);
  for (const plan::Graph& graph : plan.graphs()) {
    layouts_.emplace_back(graph.edges_size(), std::vector<int64_t>(plan.micro_batches()));
  }
  if (rank == 0 && !setup_.options.out.empty()) {
    account_.emplace(prepared_, setup_.options.out, setup_.options.overwrite, steps_done);
  }
  line_ = world.open_line([this](const std::string& result) {
    if (account_) account_->take_result(result);
  });
  setup_.options.rank = rank;
  setup_.opaque = this;
  world.set_housekeeping(true);
  engine_.emplace(prepared_, setup_, no_operators_, hardware, *line_, world.doorbell());
  engine_->watch_save_request([&policy] { return policy.is_overdue(); });
  world.set_housekeeping(false);
}

ChainRank::~ChainRank() = default;

Tensor ChainRank::arena() const {
  const RankState& rank = engine_->state();
  return {rank.arena.get(), DType::kU8, {planned_bytes(rank.plan, rank.at.stage()).activations}};
}

Tensor ChainRank::totals() const {
  return {engine_->state().totals.own(), DType::kF64, {totals::size(prepared_.plan.losses_size())}};
}

std::map<int, Tensor> ChainRank::gradients() const {
  std::map<int, Tensor> all;
  for (const plan::Stage::Held& held : shared_) {
    const ChainSizes::Shared& shared = sizes_.shared[held.param()];
    all[held.param()] = {engine_->state().parameters.gradients() + held.offset(),
                         shared.wide ? DType::kF64 : DType::kF32,
                         {shared.elements}};
  }
  return all;
}

std::vector<int> ChainRank::places_of_sums() const {
  std::vector<int> places{totals::kSquaredNorm};
  for (int loss = 0; loss < prepared_.plan.losses_size(); ++loss) {
    places.insert(places.end(), {totals::loss_sum(loss), totals::loss_count(loss)});
  }
  places.resize(sizes_.sums);
  return places;
}

std::optional<std::string> ChainRank::warning() const {
  return schedule_warning(prepared_.plan, prepared_.job.schedule().name());
}

ChainOutcome ChainRank::run(ChainTasks& tasks, bool training, int64_t step, int64_t rows) {
  world_.check();
  tasks_ = &tasks;
  engine_->run_round(training ? kTrainingGraph : kEvaluationGraph, {.step = step, .rows = rows});
  return outcome();
}

ChainOutcome ChainRank::outcome() const {
  const plan::Plan& plan = prepared_.plan;
  const RoundTotals& totals = engine_->state().totals.result();
  const auto [divisor, with_counts] = totals.losses[ChainOutcome::kDivisorAndCounts];
  const auto [sum, count] = totals.losses[with_counts != 0 ? 0 : 1];
  const double correction = count != 0 ? divisor / count : 1;
  ChainOutcome outcome{// A script's loss may be no number even where it has counted nothing.
                       .loss = std::isfinite(sum) ? totals.loss(plan) : sum,
                       .count = count,
                       .grad_norm = std::sqrt(totals.squared_norm) * correction,
                       .correction = correction,
                       .scale = gradient_scale(plan.optimizer(), correction, totals.squared_norm),
                       .finite = totals.finite(plan) && std::isfinite(sum) && std::isfinite(count),
                       .stop = totals.stop_requested,
                       .save = totals.save_requested || policy_.is_due(engine_->state().round.step),
                       .sums = {totals.squared_norm}};
  for (const RoundTotals::Loss& pair : totals.losses) {
    outcome.sums.insert(outcome.sums.end(), {pair.sum, pair.count});
  }
  outcome.sums.resize(sizes_.sums);
  return outcome;
}

void ChainRank::record(const StepMetrics& metrics) {
  if (account_) account_->step_ended(metrics);
}

std::string ChainRank::finish() {
  engine_->finish_timing();
  world_.flush_results();
  std::string summary = account_ ? account_->finish() : "";
  account_.reset();  // frees the folder now, as tensors may keep this object alive
  return summary;
}

int64_t& ChainRank::layout_of(int graph, int edge, int token) {
  return layouts_[graph][edge][token];
}

Action ChainRank::action_for(const ActionSite& site) {
  switch (site.instruction.kind()) {
    case Instruction::KERNEL:
      return kernel_action(site);
    case Instruction::START:
      return bucket_action(site);
    case Instruction::GATHER_TOTALS:
      return after_owner(site, [this] { tasks_->write_totals(); });
    case Instruction::UPDATE:
      return [this](ActionCall&) {
        tasks_->update(outcome());
        return true;
      };
    default:
      return make_action(site);
  }
}

Action ChainRank::kernel_action(const ActionSite& site) {
  const std::string& type = site.instruction.type();
  const int chunk = site.node.chunk();
  if (type == kChainAdded) return [](ActionCall&) { return true; };
  if (type == kChainWeight) {
    return [this, chunk](ActionCall& call) {
      tasks_->weight(chunk, call.token);
      return true;
    };
  }
  return [this, chunk, forward = type == kChainForward,
          graph = site.graph.training() ? kTrainingGraph : kEvaluationGraph,
          from = cargo_edge(site, true), to = cargo_edge(site, false),
          arena = site.rank.arena.get()](ActionCall& call) {
    const auto place = [&](const Tensor& token) {
      return static_cast<std::byte*>(token.data) - arena;
    };
    ChainTasks::Firing firing{.chunk = chunk, .micro_batch = call.token};
    if (!call.inputs.empty()) {
      firing.input = place(call.inputs[0]);
      firing.input_layout = layout_of(graph, from, call.token);
    }
    if (!call.outputs.empty()) firing.output = place(call.outputs[0]);
    const ChainTasks::Written written =
        forward ? tasks_->forward(firing) : tasks_->backward(firing);
    if (call.outputs.empty()) return true;
    layout_of(graph, to, call.token) = written.layout;
    call.rows = divide_up(written.bytes, call.outputs[0].shape.back());
    return true;
  };
}

Action ChainRank::bucket_action(const ActionSite& site) {
  const int storage = site.graph.values(site.instruction.outputs(0)).storage();
  const plan::Stage::Bucket& bucket =
      site.rank.plan.stages(site.rank.at.stage()).buckets(site.graph.storages(storage).bucket());
  std::vector<int> members;
  for (const plan::Stage::Held& held : shared_) {
    const int64_t offset = held.offset() - bucket.offset();
    if (offset >= 0 && offset < bucket.elements()) members.push_back(held.param());
  }
  return after_owner(site, [this, members] {
    for (const int index : members) tasks_->complete_gradients(index);
  });
}

}  // namespace sortie
