#include "runtime/io/batching.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <stdexcept>

#include "base/random.h"

namespace sortie {
namespace {

// A Feistel network over a few bits favours some orders, so this few rows are dealt outright.
constexpr int64_t kMostDealt = 64;
constexpr uint64_t kRounds = 8;

// Fisher-Yates.
std::array<uint8_t, kMostDealt> deal(uint64_t key, int64_t rows) {
  std::array<uint8_t, kMostDealt> order{};
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = 1; i < rows; ++i) std::swap(order[i], order[random_bits(key, i) % (i + 1)]);
  return order;
}

// A keyed permutation of the numbers that have `bits` bits.
uint64_t feistel(uint64_t key, unsigned bits, uint64_t value) {
  unsigned low_bits = bits / 2;
  for (uint64_t round = 0; round < kRounds; ++round) {
    const unsigned high_bits = bits - low_bits;
    const uint64_t low = value & ((uint64_t{1} << low_bits) - 1);
    // A sum, since exclusive-or would reach only the even permutations.
    const uint64_t high = (value >> low_bits) + random_bits(key, low * kRounds + round);
    value = low << high_bits | (high & ((uint64_t{1} << high_bits) - 1));
    low_bits = high_bits;
  }
  return value;
}

// Cycle walking (Black and Rogaway, "Ciphers with arbitrary finite domains"). Over half of the
// network's numbers are rows, so it takes fewer than two tries on average.
int64_t shuffled(uint64_t key, uint64_t rows, uint64_t place) {
  const auto bits = static_cast<unsigned>(std::bit_width(rows - 1));
  do {
    place = feistel(key, bits, place);
  } while (place >= rows);
  return static_cast<int64_t>(place);
}

}  // namespace

Batching::Batching(int64_t rows, int64_t batch_size, bool shuffle, uint64_t seed)
    : rows_(rows), batch_size_(batch_size), shuffle_(shuffle), key_(random_key(seed, "shuffle")) {
  if (rows < 1 || batch_size < 1) throw std::invalid_argument("a batch needs at least one row");
}

int64_t Batching::steps_per_epoch() const {
  return (rows_ - 1) / batch_size_ + 1;
}

int64_t Batching::batch_rows(int64_t step) const {
  return std::min(batch_size_, rows_ - (step - 1) % steps_per_epoch() * batch_size_);
}

void Batching::select(int64_t step, int64_t first, std::span<int64_t> rows) const {
  const int64_t steps = steps_per_epoch();
  const int64_t start = (step - 1) % steps * batch_size_ + first;
  if (!rows.empty() && (start < 0 || std::ssize(rows) > rows_ - start)) {
    throw std::out_of_range("rows beyond the end of an epoch");
  }
  std::iota(rows.begin(), rows.end(), start);
  if (!shuffle_) return;

  const uint64_t key = random_bits(key_, (step - 1) / steps);
  if (rows_ <= kMostDealt) {
    const std::array order = deal(key, rows_);
    for (int64_t& row : rows) row = order[row];
  } else {
    for (int64_t& row : rows) row = shuffled(key, rows_, row);
  }
}

}  // namespace sortie
