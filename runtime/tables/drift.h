#pragma once

#include <cstdint>
#include <vector>

namespace sortie {

// What some steps do to a row that has no gradient in them. It is linear in the row.
struct Drift {
  double weight_kept = 1;
  double average_kept = 1;
  double weight_into_average = 0;

  Drift then(const Drift& later) const {
    return {weight_kept * later.weight_kept, average_kept * later.average_kept,
            weight_into_average * later.average_kept + weight_kept * later.weight_into_average};
  }
};

// The drifts of recent steps. A quotient of running products would fail once those reach 0, as an
// average's soon do. So this keeps a tree of aligned runs, and only ever multiplies.
class DriftHistory {
 public:
  using Mark = uint16_t;  // how many steps it had at some time

  DriftHistory();

  Mark now() const { return steps_; }
  bool is_full() const { return steps_ == kLeaves - 1; }
  void add(const Drift& step);
  void clear() { steps_ = 0; }

  // Of the steps after `mark`, in a time logarithmic in their number.
  Drift since(Mark mark) const;

 private:
  static constexpr int kLeaves = 1 << 16;

  std::vector<Drift> tree_;  // node i joins nodes 2i and 2i + 1
  Mark steps_ = 0;
};

}  // namespace sortie
