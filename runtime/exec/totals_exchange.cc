#include "runtime/exec/totals_exchange.h"

#include <algorithm>
#include <cmath>

#include "base/totals.h"
#include "proto/views.h"

namespace sortie {
namespace {

// The bits of totals::kStopRequested.
constexpr int kStop = 1;
constexpr int kSave = 2;
constexpr int kDataChanged = 4;

std::vector<int> world_members(const plan::Plan& plan, int rank) {
  for (const plan::Node& node : plan.graphs(0).nodes()) {
    for (const plan::Instruction& instruction : node.instructions()) {
      if (instruction.kind() != plan::Instruction::GATHER_TOTALS || !instruction.has_ring())
        continue;
      return ring_members(plan.rings(instruction.ring()), mesh_of(plan), rank);
    }
  }
  return {rank};
}

}  // namespace

double RoundTotals::loss(const plan::Plan& plan) const {
  double total = 0;
  for (int i = 0; i < plan.losses_size(); ++i) {
    if (losses[i].count > 0) total += plan.losses(i).weight() * losses[i].sum / losses[i].count;
  }
  return total;
}

bool RoundTotals::counted_nothing() const {
  return std::ranges::all_of(losses, [](const Loss& one) { return one.count == 0; });
}

double RoundTotals::normalization(const plan::Plan& plan) const {
  return plan.divide_in_update() && losses[0].count > 0 ? 1 / losses[0].count : 1;
}

double RoundTotals::gradient_norm(const plan::Plan& plan) const {
  return std::sqrt(squared_norm) * normalization(plan);
}

bool RoundTotals::finite(const plan::Plan& plan) const {
  return std::isfinite(loss(plan)) && std::isfinite(squared_norm);
}

bool RoundTotals::allow_update(const plan::Plan& plan) const {
  return finite(plan) && !ran_dry() && !data_changed_on;
}

TotalsExchange::TotalsExchange(const plan::Plan& plan, int rank, Device& device)
    : device_(device),
      size_(totals::size(plan.losses_size())),
      ranks_(world_members(plan, rank)),
      index_(static_cast<int>(std::ranges::find(ranks_, rank) - ranks_.begin())),
      memory_(device.allocate(ranks_.size() * size_ * sizeof(double))),
      staging_(device.allocate_staging(ranks_.size() * size_ * sizeof(double) + sizeof(Notes))) {
  result_.losses.resize(plan.losses_size());
  const RankMesh mesh = mesh_of(plan);
  for (const int member : ranks_) adds_loss_.push_back(mesh.coordinates_of(member).shard() == 0);
}

void TotalsExchange::begin_round() {
  notes() = {};
  device_.fill(own(), std::byte{0}, size_ * sizeof(double));
}

void TotalsExchange::note_non_finite(int sequence) {
  if (notes().first_non_finite == 0 || sequence + 1 < notes().first_non_finite) {
    notes().first_non_finite = sequence + 1;
  }
}

bool TotalsExchange::exchange(Communicator& communicator, std::optional<int> ring) {
  if (phase_ == Phase::kCollecting) {
    static_assert(totals::kFirstNonFinite == totals::kStreamEnded + 1);
    static_assert(totals::kStopRequested == totals::kStreamEnded + 2);
    notes().requests = (stop_requested_ && stop_requested_() ? kStop : 0) |
                       (save_requested_ && save_requested_() ? kSave : 0) |
                       (data_changed_ && data_changed_() ? kDataChanged : 0);
    device_.upload(own() + totals::kStreamEnded, &notes(), sizeof(Notes));
    if (ring) {
      communicator.wait_compute(*ring);
      communicator.all_gather(*ring, {all(), DType::kF64, {std::ssize(on_host())}});
    }
    phase_ = Phase::kGathering;
  }
  if (phase_ == Phase::kGathering) {
    if (ring && !communicator.wait_comm(*ring)) return false;
    device_.download(on_host().data(), all(), on_host().size_bytes());
    device_.collect_faults();
    downloaded_ = device_.record();
    phase_ = Phase::kDownloading;
  }
  if (!downloaded_.done()) return false;
  device_.throw_faults();
  add_up();
  phase_ = Phase::kCollecting;
  return true;
}

void TotalsExchange::add_up() {
  std::ranges::fill(result_.losses, RoundTotals::Loss{});
  result_.squared_norm = 0;
  result_.stream_ended = false;
  result_.stop_requested = false;
  result_.save_requested = false;
  result_.first_non_finite.reset();
  for (size_t member = 0; member < ranks_.size(); ++member) {
    const double* theirs = &on_host()[member * size_];
    result_.squared_norm += theirs[totals::kSquaredNorm];
    result_.stream_ended |= theirs[totals::kStreamEnded] != 0;
    const auto requests = static_cast<int>(theirs[totals::kStopRequested]);
    result_.stop_requested |= (requests & kStop) != 0;
    result_.save_requested |= (requests & kSave) != 0;
    if ((requests & kDataChanged) != 0 && !result_.data_changed_on) {
      result_.data_changed_on = ranks_[member];
    }
    const auto sequence = static_cast<int>(theirs[totals::kFirstNonFinite]) - 1;
    if (sequence >= 0 &&
        (!result_.first_non_finite || sequence < result_.first_non_finite->sequence)) {
      result_.first_non_finite = {sequence, ranks_[member]};
    }
    if (!adds_loss_[member]) continue;
    for (int loss = 0; loss < std::ssize(result_.losses); ++loss) {
      result_.losses[loss].sum += theirs[totals::loss_sum(loss)];
      result_.losses[loss].count += theirs[totals::loss_count(loss)];
    }
  }
}

}  // namespace sortie
