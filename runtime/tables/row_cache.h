#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/mesh.h"
#include "kernels/operands.h"
#include "runtime/tables/parcel.h"
#include "runtime/tables/row_gradients.h"
#include "runtime/tables/row_index.h"
#include "sortie/plan.pb.h"

namespace sortie {

// All that a trainer has of a sparse parameter: the whole rows that one round looks up, and their
// gradients. Its size follows from the batch. Tensors are in host memory, and have the rank's own
// columns; a row that is another mp rank's reads as zeros. Only the constructor allocates.
class RowCache {
 public:
  RowCache(const plan::Plan& plan, int param, const Coordinates& at);

  int64_t width() const { return gradients_.width(); }

  // Forgets all rows.
  void clear() { held_.clear(); }
  // Takes the ids and rows of one of a table's parts.
  void take_rows(Parcel& parcel);

  // Wishes for a row ahead of its lookup, which will say so if there is no such row.
  void wish_ahead(int64_t id);
  // Wishes for the rows that it lacks, and returns whether there are any. Throws BadIndex.
  bool wish_for_missing(const Tensor& ids);
  // Call before put_wishes(), and clear_wishes() after the last.
  void sort_wishes();
  bool wishes_for(const plan::Tables::Part& part) const;
  void put_wishes(Parcel& parcel, const plan::Tables::Part& part) const;
  void clear_wishes();

  void look_up(const Tensor& ids, const Tensor& rows) const;

  // The row `padding` gets none.
  void add_gradients(const Tensor& gradients, const Tensor& ids, int64_t padding);
  // Call before put_gradients(), and clear_gradients() after the last.
  void sort_gradients();
  size_t gradient_bytes(const plan::Tables::Part& part) const;
  void put_gradients(Parcel& parcel, const plan::Tables::Part& part) const;
  void clear_gradients() { gradients_.clear(); }

 private:
  RowCache(const Shard& shard, int64_t most_rows, bool pushes);

  IndexedAxis axis_;
  std::vector<Range> columns_;  // the rank's own, of a whole row
  int64_t own_width_;
  bool pushes_;
  RowIndex held_;
  std::vector<float> values_;  // by place in held_
  RowIndex wishes_;
  std::vector<int64_t> sorted_wishes_;
  RowGradients gradients_;
  std::vector<int64_t> sorted_gradients_;
  std::vector<float> whole_gradient_;  // of one row; zero in other ranks' columns
};

}  // namespace sortie
