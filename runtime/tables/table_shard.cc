#include "runtime/tables/table_shard.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "proto/optimizers.h"
#include "proto/views.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/optimizers.h"
#include "runtime/update_rule.h"

namespace sortie {
namespace {

constexpr int64_t kMostBatchRows = 32;
constexpr int64_t kBatchElements = 2048;  // with all its slots, a batch stays in the first cache
constexpr size_t kRowsAhead = 8;

// Touches every page now. Else each step would fault in pages of a large table for a long time.
DeviceMemory allocate_resident(size_t bytes) {
  constexpr size_t kPage = 4096;
  DeviceMemory memory = make_cpu_device(1)->allocate(bytes);
  for (size_t at = 0; at < bytes; at += kPage) memory.get()[at] = std::byte{0};
  return memory;
}

}  // namespace

TableShard::TableShard(const Optimizer& optimizer, const plan::Param& param, int64_t rows,
                       int64_t width)
    : rows_(rows),
      width_(width),
      rule_(update_rule_of(optimizer)),
      lr_scale_(static_cast<float>(param.lr_scale())),
      weight_decay_(static_cast<float>(param.weight_decay())),
      skips_rows_(can_skip_rows(optimizer, param.weight_decay())),
      skips_zeros_(skips_rows_ && is_adamw(optimizer)),
      averaging_(averaging_of(optimizer)),
      batch_rows_(
          std::clamp<int64_t>(kBatchElements / std::max<int64_t>(width, 1), 1, kMostBatchRows)),
      batch_gradients_(batch_rows_ * width) {
  const size_t bytes = rows * width * sizeof(float);
  for (int which = kWeights; which <= state_per_element(optimizer); ++which) {
    slots_[which] = allocate_resident(bytes);
    batch_[which].resize(batch_rows_ * width);
  }
  rule_.weights = batch(kWeights);
  rule_.gradients = batch_gradients_.data();
  rule_.first_state = slots_[kFirstState] ? batch(kFirstState) : nullptr;
  rule_.second_state = slots_[kSecondState] ? batch(kSecondState) : nullptr;
  if (averaging_) slots_[kAverage] = allocate_resident(bytes);
  if (!skips_rows_ || (weight_decay_ == 0 && !averaging_)) return;
  history_.emplace();
  marks_ = allocate_resident(rows * sizeof(DriftHistory::Mark));
}

bool TableShard::untouched_rows_change() const {
  return !skips_rows_ || weight_decay_ != 0;
}

DriftHistory::Mark& TableShard::mark_of(int64_t row) const {
  return reinterpret_cast<DriftHistory::Mark*>(marks_.get())[row];
}

bool TableShard::is_behind(int64_t row) const {
  return history_ && mark_of(row) != history_->now();
}

// Rows of a large table are in no cache, and waiting for them one by one would be most of the cost.
void TableShard::prefetch(int64_t row, int which) const {
  constexpr int64_t kLine = 16;
  constexpr int64_t kMostElements = 128;  // by then the processor has seen the pattern
  if (row < 0 || !slots_[which]) return;
  if (history_) __builtin_prefetch(&mark_of(row));
  for (int64_t column = 0; column < std::min(width_, kMostElements); column += kLine) {
    __builtin_prefetch(slot(which) + row * width_ + column);
  }
}

void TableShard::read(int64_t row, Range columns, Version version, float* out) const {
  const int64_t first = row * width_ + columns.begin;
  const bool averaged = version == Version::kAveraged && averaging_;
  std::copy_n((averaged ? average() : weights()) + first, columns.size, out);
  if (!is_behind(row)) return;
  const Drift drift = history_->since(mark_of(row));
  const std::span values(out, columns.size);
  if (averaged) {
    cpu::mix(values, drift.average_kept, weights() + first, drift.weight_into_average);
  } else {
    cpu::mix(values, drift.weight_kept, out, 0);
  }
}

void TableShard::read_rows(std::span<const int64_t> rows, Version version, float* out) const {
  for (size_t i = 0; i < rows.size(); ++i, out += width_) {
    if (i + kRowsAhead < rows.size()) prefetch(rows[i + kRowsAhead], kWeights);
    if (rows[i] < 0) {
      std::fill_n(out, width_, 0.0F);
    } else {
      read(rows[i], {0, width_}, version, out);
    }
  }
}

void TableShard::read_elements(Range elements, Version version, float* out) const {
  for (int64_t at = elements.begin; at < elements.end();) {
    const Range columns{at % width_, std::min(width_ - at % width_, elements.end() - at)};
    read(at / width_, columns, version, out + (at - elements.begin));
    at += columns.size;
  }
}

void TableShard::read_stored(std::span<const float> stored, float* out) const {
  for (const auto& [start, version] :
       {std::pair(weights(), Version::kLive), std::pair(average(), Version::kAveraged)}) {
    const std::less<> before;
    if (start == nullptr || before(stored.data(), start) ||
        !before(stored.data(), start + rows_ * width_))
      continue;
    return read_elements({stored.data() - start, std::ssize(stored)}, version, out);
  }
  std::ranges::copy(stored, out);
}

// Leaves the row's mark to the caller.
void TableShard::catch_up(int64_t row) {
  if (!is_behind(row)) return;
  const Drift drift = history_->since(mark_of(row));
  const std::span values = row_of(kWeights, row);
  if (averaging_) {
    cpu::mix(row_of(kAverage, row), drift.average_kept, values.data(), drift.weight_into_average);
  }
  cpu::mix(values, drift.weight_kept, values.data(), 0);
}

void TableShard::catch_up() {
  if (!history_ || history_->now() == 0) return;
  for (int64_t row = 0; row < rows_; ++row) {
    catch_up(row);
    mark_of(row) = 0;
  }
  history_->clear();
}

Drift TableShard::drift_of(const StepScalars& step) const {
  const double kept = 1 - step.lr * lr_scale_ * weight_decay_;
  const double share = averaging_ ? averaging_->share_of(step.step) : 0;
  return {kept, 1 - share, share * kept};
}

void TableShard::update(const RowGradients& gradients, const StepScalars& step) {
  const int64_t count = skips_rows_ ? gradients.size() : rows_;
  std::array<int64_t, kMostBatchRows> every_row{};
  for (int64_t first = 0; first < count; first += batch_rows_) {
    const int64_t size = std::min(batch_rows_, count - first);
    if (skips_rows_) {
      update_batch(gradients.rows().subspan(first, size), gradients, step);
    } else {
      std::iota(every_row.begin(), every_row.end(), first);
      update_batch(std::span(every_row).first(size), gradients, step);
    }
  }
  if (!history_) return;
  history_->add(drift_of(step));
  if (history_->is_full()) catch_up();
}

void TableShard::update_batch(std::span<const int64_t> rows, const RowGradients& gradients,
                              const StepScalars& step) {
  for (const int64_t row : rows) {
    for (int which = kWeights; which < kSlots; ++which) prefetch(row, which);
  }
  const int64_t count = std::ssize(rows);
  for (int64_t i = 0; i < count; ++i) {
    catch_up(rows[i]);
    for (int which = kWeights; which < kAverage && slots_[which]; ++which) {
      std::copy_n(slot(which) + rows[i] * width_, width_, batch(which) + i * width_);
    }
    // The last batch left zeros.
    if (const float* gradient = gradients.find(rows[i])) {
      std::copy_n(gradient, width_, batch_gradients_.data() + i * width_);
    }
  }

  cpu::apply_update(rule_, {{0, count * width_}, lr_scale_, weight_decay_}, step);

  const Drift drift = drift_of(step);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = rows[i] * width_;
    if (skips_zeros_) {
      keep_only_decay(rows[i], gradients.find(rows[i]), i * width_,
                      static_cast<float>(drift.weight_kept));
    }
    for (int which = kWeights; which < kAverage && slots_[which]; ++which) {
      std::copy_n(batch(which) + i * width_, width_, slot(which) + first);
    }
    if (averaging_) {
      const double share = averaging_->share_of(step.step);
      cpu::mix(row_of(kAverage, rows[i]), 1 - share, weights() + first, share);
    }
    if (history_) mark_of(rows[i]) = static_cast<DriftHistory::Mark>(history_->now() + 1);
  }
}

// Takes back the update of each element whose gradient is 0. Going by elements gives the same
// result however a row is split, and whether or not padding was looked up.
void TableShard::keep_only_decay(int64_t row, const float* gradient, int64_t offset, float kept) {
  for (int64_t column = 0; column < width_; ++column) {
    if (gradient[column] != 0) continue;
    const int64_t element = row * width_ + column;
    batch(kWeights)[offset + column] = weights()[element] * kept;
    batch(kFirstState)[offset + column] = slot(kFirstState)[element];
    batch(kSecondState)[offset + column] = slot(kSecondState)[element];
  }
}

}  // namespace sortie
