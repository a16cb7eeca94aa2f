#include "runtime/tables/drift.h"

#include <cmath>

namespace sortie {
namespace {

// No float could tell such a factor from 0, and subnormal doubles are slow.
double flushed(double factor) {
  constexpr double kNegligible = 1e-100;
  return std::abs(factor) < kNegligible ? 0 : factor;
}

}  // namespace

DriftHistory::DriftHistory() : tree_(size_t{2} * kLeaves) {}

void DriftHistory::add(const Drift& step) {
  int node = kLeaves + steps_++;
  tree_[node] = step;
  for (; node % 2 == 1; node /= 2) {
    const Drift both = tree_[node - 1].then(tree_[node]);
    tree_[node / 2] = {flushed(both.weight_kept), flushed(both.average_kept),
                       flushed(both.weight_into_average)};
  }
}

Drift DriftHistory::since(Mark mark) const {
  Drift earlier;
  Drift later;
  for (int begin = kLeaves + mark, end = kLeaves + steps_; begin < end; begin /= 2, end /= 2) {
    if (begin % 2 == 1) earlier = earlier.then(tree_[begin++]);
    if (end % 2 == 1) later = tree_[--end].then(later);
  }
  return earlier.then(later);
}

}  // namespace sortie
