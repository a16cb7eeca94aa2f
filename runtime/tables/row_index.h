#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace sortie {

// Distinct rows of a table. Each has a place: they count from 0, in the order of insertion. Only
// the constructor allocates.
class RowIndex {
 public:
  static constexpr int64_t kAbsent = -1;

  explicit RowIndex(int64_t most_rows);

  // Returns the row's place, new or not. More than `most_rows` are a std::logic_error.
  int64_t insert(int64_t row);
  int64_t find(int64_t row) const { return buckets_[bucket_of(row)]; }
  // Takes time in proportion to the rows that there are.
  void clear();

  int64_t size() const { return std::ssize(rows_); }
  std::span<const int64_t> rows() const { return rows_; }

 private:
  size_t bucket_of(int64_t row) const;

  int64_t most_rows_;
  std::vector<int64_t> rows_;
  std::vector<int64_t> buckets_;  // an open hash table of places
};

}  // namespace sortie
