#include "runtime/tables/row_index.h"

#include <bit>
#include <stdexcept>

#include "base/random.h"

namespace sortie {

RowIndex::RowIndex(int64_t most_rows)
    : most_rows_(most_rows),
      buckets_(std::bit_ceil(static_cast<size_t>(2 * most_rows + 1)), kAbsent) {
  rows_.reserve(most_rows);
}

// The bucket that has the row, or else the free one that would.
size_t RowIndex::bucket_of(int64_t row) const {
  const size_t mask = buckets_.size() - 1;
  size_t bucket = random_bits(0, row) & mask;
  while (buckets_[bucket] != kAbsent && rows_[buckets_[bucket]] != row) {
    bucket = (bucket + 1) & mask;
  }
  return bucket;
}

int64_t RowIndex::insert(int64_t row) {
  int64_t& place = buckets_[bucket_of(row)];
  if (place != kAbsent) return place;
  if (size() == most_rows_) throw std::logic_error("a table has more touched rows than planned");
  place = size();
  rows_.push_back(row);
  return place;
}

// Last first, so that the search for each row passes only rows that are still there.
void RowIndex::clear() {
  for (; !rows_.empty(); rows_.pop_back()) buckets_[bucket_of(rows_.back())] = kAbsent;
}

}  // namespace sortie
