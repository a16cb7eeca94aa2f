#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "base/average.h"
#include "runtime/device.h"
#include "runtime/tables/drift.h"
#include "runtime/tables/row_gradients.h"

namespace sortie {

class Optimizer;
namespace plan {
class Param;
}

// Rows of a parameter in host memory, numbered from 0, with their optimizer state and their
// average.
//
// If the optimizer can_skip_rows(), an update visits only the rows that have a gradient. The others
// fall behind in weight decay and in the average, and whatever reads them makes up for that. Any
// other optimizer visits all rows. Only the constructor allocates.
class TableShard {
 public:
  enum class Version { kLive, kAveraged };  // without averaging, the two are one

  // `param` gives lr_scale and weight_decay. All numbers start at 0.
  TableShard(const Optimizer& optimizer, const plan::Param& param, int64_t rows, int64_t width);

  int64_t rows() const { return rows_; }
  int64_t width() const { return width_; }
  // Whether an update may change the live weights of a row that has no gradient.
  bool untouched_rows_change() const;

  // Each has rows × width numbers, or is null if the optimizer keeps none. They are up to date, and
  // may be written, only before the first update and after catch_up().
  float* weights() const { return slot(kWeights); }
  std::array<float*, 2> state() const { return {slot(kFirstState), slot(kSecondState)}; }
  float* average() const { return slot(kAverage); }

  // Reading changes nothing, so it never affects training. A negative row reads as zeros.
  void read_rows(std::span<const int64_t> rows, Version version, float* out) const;
  void read_elements(Range elements, Version version, float* out) const;
  // What catch_up() would make of `stored`, a stretch of one of the slots above.
  void read_stored(std::span<const float> stored, float* out) const;

  // Call once in every step, even if no row has a gradient.
  void update(const RowGradients& gradients, const StepScalars& step);
  // Brings all rows up to date. That rounds them, so replicas must do it after the same steps.
  void catch_up();

 private:
  enum Slot { kWeights, kFirstState, kSecondState, kAverage, kSlots };

  float* slot(int which) const { return reinterpret_cast<float*>(slots_[which].get()); }
  std::span<float> row_of(int which, int64_t row) const {
    return {slot(which) + row * width_, static_cast<size_t>(width_)};
  }
  DriftHistory::Mark& mark_of(int64_t row) const;
  bool is_behind(int64_t row) const;
  void prefetch(int64_t row, int which) const;
  void read(int64_t row, Range columns, Version version, float* out) const;
  void catch_up(int64_t row);
  Drift drift_of(const StepScalars& step) const;
  void update_batch(std::span<const int64_t> rows, const RowGradients& gradients,
                    const StepScalars& step);
  void keep_only_decay(int64_t row, const float* gradient, int64_t offset, float kept);
  float* batch(int which) { return batch_[which].data(); }

  int64_t rows_;
  int64_t width_;
  Update rule_;
  float lr_scale_;
  float weight_decay_;
  bool skips_rows_;
  bool skips_zeros_;  // lazy_adamw
  std::optional<Averaging> averaging_;
  std::array<DeviceMemory, kSlots> slots_;

  // Only if rows fall behind.
  std::optional<DriftHistory> history_;
  DeviceMemory marks_;  // by row: when it was last up to date

  // Rows are updated a few at a time, side by side, by the code that updates dense parameters.
  int64_t batch_rows_;
  std::array<std::vector<float>, kAverage> batch_;
  std::vector<float> batch_gradients_;
};

}  // namespace sortie
