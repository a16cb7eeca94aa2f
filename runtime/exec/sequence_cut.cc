#include "runtime/exec/sequence_cut.h"

#include <algorithm>
#include <span>

#include "runtime/io/batching.h"
#include "runtime/io/dataset.h"
#include "sortie/plan.pb.h"

namespace sortie {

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
  round.data->read(column_, rows, reinterpret_cast<std::byte*>(lengths_.data()));
  known = {round.data, round.batch, 1};
  for (const int64_t length : std::span(lengths_).first(part.size)) {
    known.length = std::max(known.length, length);
  }
  return known.length;
}

}  // namespace sortie
