#include "runtime/operands.h"

#include <fmt/core.h>

#include "base/types.h"

namespace sortie {

bool takes_integers(const KernelSpec& spec) {
  const DType dtype = spec.inputs[0].dtype;
  if (dtype != DType::kF32 && dtype != DType::kI64) {
    throw InputError(
        fmt::format("the kernel {} takes F32 or I64, but was given {}", spec.type, name_of(dtype)));
  }
  return dtype == DType::kI64;
}

IndexedAxis::IndexedAxis(const Shard& shard, int axis, std::string_view noun,
                         std::string_view entries)
    : size_(shard.whole()[axis]), extent_(size_), held_{0, size_}, noun_(noun), entries_(entries) {
  if (shard.split().axis != axis) return;
  extent_ = shard.extent();
  held_ = shard.range();
}

IndexedAxis IndexedAxis::rows_of(const KernelSpec::Operand& table) {
  return {table.shard, 0, "id", "the table's rows"};
}

IndexedAxis IndexedAxis::classes_of(const KernelSpec::Operand& logits) {
  return {logits.shard, logits.shard.whole().rank() - 1, "label", "the classes"};
}

IndexedAxis IndexedAxis::lanes_of(const KernelSpec::Operand& cache) {
  return {cache.shard, kLaneAxis, "lane", "the cache's lanes"};
}

IndexedAxis IndexedAxis::positions_of(const KernelSpec::Operand& cache) {
  return {cache.shard, kPositionAxis, "position", "the cache's positions"};
}

std::string IndexedAxis::describe(int64_t bad_index) const {
  return fmt::format("{} {} is out of range: {} are numbered 0 to {}", noun_, bad_index, entries_,
                     size_ - 1);
}

void IndexedAxis::refuse(const Tensor& indices, int64_t at) const {
  throw BadIndex(describe(indices.values<int64_t>()[at]), at / indices.shape.elements(1));
}

std::string describe_bad_row(int64_t index) {
  return fmt::format("index {} is out of range: x has no such row in this micro-batch", index);
}

std::string describe_bad_logits() {
  return "no token can be chosen, as the logits hold NaN or have no finite maximum. Check the "
         "weights";
}

}  // namespace sortie
