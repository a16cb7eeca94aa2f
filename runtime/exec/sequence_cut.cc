#include "runtime/exec/sequence_cut.h"

#include <algorithm>
#include <span>

#include "runtime/io/batching.h"
#include "runtime/io/dataset.h"
#include "sortie/plan.pb.h"

namespace sortie {

int64_t longest_of(const Dataset& data, int lengths_column, std::span<const int64_t> rows,
                   std::span<int64_t> room) {
  data.read(lengths_column, rows, reinterpret_cast<std::byte*>(room.data()));
  int64_t longest = 1;
  for (const int64_t length : room.first(rows.size())) longest = std::max(longest, length);
  return longest;
}

SequenceCut::SequenceCut(const RankState& rank, int lengths_column)
    : rank_(rank),
      column_(lengths_column),
      known_(rank.plan.micro_batches()),
      rows_(rank.plan.max_rows()),
      lengths_(rank.plan.max_rows()) {}

int64_t SequenceCut::of(int micro_batch) {
  const Round& round = rank_.round;
  Known& known = known_[micro_batch];
  if (known.data == round.data && known.batch == round.batch) return known.length;
  const Range part = rank_.micro_batch(micro_batch);
  const std::span rows = std::span(rows_).first(part.size);
  round.batching->select(round.batch, part.begin, rows);
  known = {round.data, round.batch, longest_of(*round.data, column_, rows, lengths_)};
  return known.length;
}

}  // namespace sortie
