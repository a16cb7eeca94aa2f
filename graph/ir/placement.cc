#include "graph/ir/placement.h"

#include <stdexcept>

namespace sortie::ir {

Placement Placement::split(Axes axes, const Split& split) {
  Placement placement;
  for (const Axis axis : kAxes) {
    if (axes.contains(axis)) placement.splits[axis] = split;
  }
  return placement;
}

Axes Placement::split_axes() const {
  Axes axes;
  for (const Axis axis : kAxes) {
    if (!splits[axis].replicated()) axes = axes | axis;
  }
  return axes;
}

// What makes a rank's part smaller comes first, so that the sum over the other axes moves less.
std::vector<Move> route(Placement from, const Placement& to) {
  if (!from.partial.contains(to.partial)) throw std::logic_error("no reshard makes a partial sum");
  Axes recut;
  for (const Axis axis : kAxes) {
    if (from.splits[axis] != to.splits[axis]) recut = recut | axis;
  }
  std::vector<Move> moves;
  const auto move = [&](Move::Kind kind, Axes axes, const Placement& cut_like) {
    if (axes.empty()) return;
    from.partial = from.partial - axes;
    for (const Axis axis : kAxes) {
      if (axes.contains(axis)) from.splits[axis] = cut_like.splits[axis];
    }
    moves.push_back({kind, axes, from});
  };
  const Axes gathered = recut & from.split_axes();
  const Axes sliced = (recut & to.split_axes()) - from.partial;
  move(Move::Kind::kReduceScatter, from.partial & to.split_axes(), to);
  move(Move::Kind::kAllReduce, from.partial - to.partial, {});
  move(Move::Kind::kAllGather, gathered, {});
  move(Move::Kind::kSlice, sliced, to);
  return moves;
}

}  // namespace sortie::ir
