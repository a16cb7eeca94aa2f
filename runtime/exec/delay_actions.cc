// The instructions that fill and read a DelayLine.
#include <algorithm>
#include <functional>
#include <utility>

#include "proto/views.h"
#include "runtime/exec/action.h"
#include "runtime/state/delay_line.h"

namespace sortie {
namespace {

using Planned = plan::DelayLine;

// One instruction's use of a line. Its node fires in order, so it can count the tokens itself.
class LineUser {
 public:
  explicit LineUser(const ActionSite& site)
      : rank_(site.rank),
        planned_(rank_.plan.delay_lines(site.instruction.index())),
        line_(*rank_.delay_lines[site.instruction.index()]),
        row_bytes_(DelayLine::row_bytes(planned_)),
        has_rows_(has_rows(shape_from(planned_.shape()))),
        firings_(site.node.firings()),
        validating_(!site.graph.training() && rank_.plan.has_optimizer()) {}

  bool hold(ActionCall& call) {
    const int token = next_token();
    if (planned_.kind() == Planned::BY_STEP && token > 0) return true;
    const DelayLine::Entry entry = line_.at(rank_.round.step, token);
    const bool by_row = planned_.kind() == Planned::BY_ROW;
    if (has_rows_) entry.rows = by_row ? rank_.round.rows : call.rows;
    std::byte* const own = entry.data + (by_row ? call.micro_batch.begin * row_bytes_ : 0);
    const size_t bytes = call.inputs[0].bytes();
    rank_.device.download(own, call.inputs[0].data, bytes);
    if (call.outputs.empty()) return true;
    rank_.device.upload(part_of(call.outputs[0], replica_of(rank_.plan, rank_.at)), own, bytes);
    return true;
  }

  bool hold_others(ActionCall& call) {
    const int token = next_token();
    const DelayLine::Entry entry = line_.at(rank_.round.step, token);
    const int replicas = replicas_of(rank_.plan);
    for (int replica = 0; replica < replicas; ++replica) {
      if (replica == replica_of(rank_.plan, rank_.at)) continue;
      const Range rows = micro_batch_rows(rank_.round.rows, replicas, replica, firings_, token);
      rank_.device.download(entry.data + rows.begin * row_bytes_, part_of(call.inputs[0], replica),
                            rows.size * row_bytes_);
    }
    return true;
  }

  bool deliver(ActionCall& call) {
    const int token = next_token();
    const Tensor& output = call.outputs[0];
    const int64_t step = rank_.round.step - planned_.steps();
    auto bytes = static_cast<int64_t>(output.bytes());
    int64_t held = 0;
    if (step >= 1 && (!validating_ || planned_.kind() == Planned::BY_STEP)) {
      const DelayLine::Entry entry = line_.at(step, token);
      int64_t first_row = 0;
      if (planned_.kind() == Planned::BY_ROW) {
        first_row = std::min(call.micro_batch.begin, entry.rows);
        held = std::min(bytes, (entry.rows - first_row) * row_bytes_);
      } else if (has_rows_) {
        call.rows = entry.rows;
        held = bytes = entry.rows * row_bytes_;
      } else {
        held = bytes;
      }
      rank_.device.upload(output.data, entry.data + first_row * row_bytes_, held);
    }
    if (held < bytes) {
      rank_.device.fill(static_cast<std::byte*>(output.data) + held, std::byte{0}, bytes - held);
    }
    return true;
  }

 private:
  int next_token() { return std::exchange(token_, (token_ + 1) % firings_); }

  std::byte* part_of(const Tensor& staging, int replica) const {
    return static_cast<std::byte*>(staging.data) + replica * rank_.plan.max_rows() * row_bytes_;
  }

  RankState& rank_;
  const Planned& planned_;
  const DelayLine& line_;
  int64_t row_bytes_;
  bool has_rows_;
  int firings_;
  bool validating_;
  int token_ = 0;
};

}  // namespace

Action hold_action(const ActionSite& site) {
  return std::bind_front(site.instruction.type().empty() ? &LineUser::hold : &LineUser::hold_others,
                         LineUser(site));
}

Action deliver_action(const ActionSite& site) {
  return std::bind_front(&LineUser::deliver, LineUser(site));
}

}  // namespace sortie
