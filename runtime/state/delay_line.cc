#include "runtime/state/delay_line.h"

#include "proto/views.h"

namespace sortie {
namespace {

// An entry starts with its rows.
constexpr int64_t kHeaderBytes = sizeof(int64_t);

int64_t entries_of(const plan::DelayLine& line) {
  return line.kind() == plan::DelayLine::BY_MICRO_BATCH ? line.tokens() : 1;
}

int64_t entry_bytes(const plan::Plan& plan, const plan::DelayLine& line) {
  const int64_t rows = line.kind() == plan::DelayLine::BY_ROW ? plan.batch_size()
                       : has_rows(shape_from(line.shape()))   ? plan.max_rows()
                                                              : 1;
  return kHeaderBytes + round_up(rows * DelayLine::row_bytes(line), kHeaderBytes);
}

}  // namespace

int64_t DelayLine::row_bytes(const plan::DelayLine& line) {
  return with_rows(shape_from(line.shape()), 1).elements() *
         static_cast<int64_t>(size_of(dtype_of(line.dtype())));
}

int64_t DelayLine::bytes_of(const plan::Plan& plan, const plan::DelayLine& line) {
  return (line.steps() + 1) * entries_of(line) * entry_bytes(plan, line);
}

DelayLine::DelayLine(const plan::Plan& plan, const plan::DelayLine& line, Device& device)
    : places_(line.steps() + 1),
      entries_(entries_of(line)),
      entry_bytes_(entry_bytes(plan, line)),
      memory_(device.allocate_staging(bytes_of(plan, line))) {}

DelayLine::Entry DelayLine::at(int64_t step, int token) const {
  std::byte* const entry =
      memory_.get() + (step % places_ * entries_ + token % entries_) * entry_bytes_;
  return {*reinterpret_cast<int64_t*>(entry), entry + kHeaderBytes};
}

std::span<float> DelayLine::words() const {
  return {reinterpret_cast<float*>(memory_.get()),
          static_cast<size_t>(places_ * entries_ * entry_bytes_) / sizeof(float)};
}

std::vector<std::shared_ptr<DelayLine>> make_delay_lines(const plan::Plan& plan, int stage,
                                                         Device& device) {
  std::vector<std::shared_ptr<DelayLine>> lines;
  for (const plan::DelayLine& line : plan.delay_lines()) {
    lines.push_back(line.stage() == stage ? std::make_shared<DelayLine>(plan, line, device)
                                          : nullptr);
  }
  return lines;
}

}  // namespace sortie
