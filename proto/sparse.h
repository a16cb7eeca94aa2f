// The sizes of parameters that the local updater trains by rows.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/views.h"

namespace sortie {

// The parameters of which a stage's ranks hold such a table.
std::vector<int> tables_of(const plan::Plan& plan, int stage);

// The ranks that hold the same shard, and so sum their rows.
int copies_of(const plan::Plan& plan, const plan::Param& table);

// The most rows that have a gradient once those are summed.
int64_t summed_rows(const plan::Plan& plan, const plan::Param& table);

// Of one rank's part of an exchange: the numbers of its rows, and then their gradients.
int64_t packed_bytes(int64_t rows, int64_t width);

// Of all parts at their largest. 0 if there is nobody to exchange with.
int64_t exchange_bytes(const plan::Plan& plan, const plan::Param& table);

// What a rank's tables take.
struct TableBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer_state = 0;
  int64_t exchange = 0;  // on the device; all else is in host memory
};
TableBytes table_bytes(const plan::Plan& plan, int stage);

// What planned_bytes leaves for a GPU.
StageBytes gpu_bytes(const plan::Plan& plan, int stage);

}  // namespace sortie
