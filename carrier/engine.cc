#include "carrier/engine.h"

#include <fmt/core.h>
#include <glog/logging.h>

#include "carrier/results.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/exec/graph_worker.h"

namespace sortie {
namespace {

constexpr double kUsualStallSeconds = 600;
// Only bounds how late a stall is noticed: whatever else can happen rings the doorbell.
constexpr std::chrono::milliseconds kLongestSleep{250};

}  // namespace

Engine::Engine(const PreparedJob& prepared, const CarrierSetup& setup, const Operators& operators,
               Control& control, Doorbell& doorbell)
    : control_(control),
      doorbell_(doorbell),
      rank_(setup.options.rank),
      stall_timeout_(prepared.job.has_stall_timeout() ? prepared.job.stall_timeout()
                                                      : kUsualStallSeconds),
      links_(prepared, setup, control, doorbell),
      spin_(links_.spin()),
      device_(make_cpu_device(std::max(1, prepared.job.threads()))),
      state_(prepared.plan, rank_, *device_, links_.connect_rings(), operators, hooks(setup)),
      host_([&doorbell] { doorbell.ring(); }, links_.networked()) {
  VLOG(1) << fmt::format("[rank {}] computes on {}", rank_, device_->description());
  for (int graph = 0; graph < prepared.plan.graphs_size(); ++graph) {
    workers_.push_back(make_graph_worker(state_, graph));
    sequencers_.push_back(std::make_unique<Sequencer>(
        prepared.plan, graph, rank_, host_, *workers_.back(),
        [this](int rank, const Message& message) { route(rank, message); }));
  }
  buses_ = links_.connect_buses(host_, [this](const Message& message) { route(rank_, message); });
  state_.parameters.load(prepared.weights.get());
}

RankHooks Engine::hooks(const CarrierSetup& setup) {
  return {
      .fetched =
          [this](int fetch, const Tensor& tensor) {
            send_rows(control_, fetch, state_.at.dp, state_.round.step, tensor);
          },
      // Polling between kernels is what lets a reduction overlap backward.
      .working =
          [this] {
            control_.check();
            transfers_moved_ |= state_.communicator.poll();
          },
      .awaiting_input = [this](bool awaiting) { control_.set_awaiting_input(awaiting); },
      .poison = setup.poison,
  };
}

void Engine::route(int rank, const Message& message) {
  control_.note_progress();
  if (rank == rank_) return sequencers_.at(message.graph)->deliver(message);
  (links_.shares_memory_with(rank) ? buses_.local : buses_.remote)->send(rank, message);
}

bool Engine::poll_peers(Sequencer& sequencer) {
  bool moved = state_.communicator.poll() || transfers_moved_;
  transfers_moved_ = false;
  if (moved) sequencer.retry();
  if (buses_.local) moved |= buses_.local->poll();
  if (buses_.remote) moved |= buses_.remote->poll();
  return moved;
}

const RoundTotals& Engine::run_round(int graph, const Round& round) {
  Sequencer& sequencer = *sequencers_[graph];
  state_.begin_round(round);
  sequencer.begin_round(round.step);
  const std::function<bool()> poll = [&] { return poll_peers(sequencer); };
  control_.note_progress();
  for (sequencer.run(); !sequencer.round_done(); sequencer.run()) {
    if (poll()) {
      control_.note_progress();
      continue;
    }
    control_.check();
    check_stall(sequencer);
    doorbell_.wait(poll, spin_, kLongestSleep);
  }
  return state_.totals.result();
}

void Engine::check_stall(const Sequencer& sequencer) const {
  if (control_.idle_for() < stall_timeout_) return;
  throw RunError(fmt::format(
      "no rank has made progress for {:g} s. In step {}, {}. If one operator takes that long, "
      "raise --stall-timeout.",
      stall_timeout_.count(), state_.round.step, sequencer.describe_wait()));
}

}  // namespace sortie
