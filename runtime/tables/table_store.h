#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/mesh.h"
#include "runtime/device.h"
#include "runtime/tables/parcel.h"
#include "runtime/tables/table_shard.h"
#include "runtime/update_rule.h"
#include "sortie/plan.pb.h"

namespace sortie {

// One table's parts of the parameters, with their optimizer state, in host memory.
class TableStore {
 public:
  using Version = TableShard::Version;

  // A pointer is null where the optimizer keeps nothing.
  struct Slots {
    float* weights = nullptr;
    std::array<float*, 2> state{};
    float* average = nullptr;
  };
  struct Dense {
    const plan::Tables::Part& part;
    Slots slots;
    float* gradients = nullptr;

    const float* values(Version version) const {
      return version == Version::kAveraged && slots.average != nullptr ? slots.average
                                                                       : slots.weights;
    }
  };
  struct Rows {
    const plan::Tables::Part& part;
    std::unique_ptr<TableShard> shard;
    RowGradients gradients;  // of the latest sum

    // Up to date only after the shard's catch_up().
    Slots slots() const { return {shard->weights(), shard->state(), shard->average()}; }
  };
  // Which of the rows that a request names.
  enum class Choice {
    kAll,
    kEarly,  // those that the next update changes only if they have a gradient
    kLate,   // after that update: those for which kEarly gave nothing, or what is now stale
  };

  TableStore(const plan::Plan& plan, int table, int threads);

  std::span<const Dense> dense() const { return dense_; }
  std::span<const Rows> rows() const { return rows_; }

  // Adds one parcel of each rank of the mesh, in the ranks' order. Returns the squared norm.
  double sum_gradients(std::span<Parcel* const> pushed);
  void update(const StepScalars& step);

  // These two append to `reply`. put_rows() reads the ids from `request`.
  void put_dense(Parcel& reply, int rank, Version version) const;
  void put_rows(Parcel& reply, Parcel& request, Version version, Choice choice);
  // About what they append for that rank, and for a request of that size.
  size_t dense_bytes(int rank) const;
  size_t row_bytes(const Parcel& request) const;

 private:
  void hold_dense();
  void hold_rows();
  float* allocate(int64_t elements);

  const plan::Plan& plan_;
  const plan::Tables::Table& table_;
  RankMesh mesh_;
  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> memory_;
  std::vector<Dense> dense_;
  std::vector<Rows> rows_;
  double squared_norm_ = 0;
  Device::SquareSum add_squared_norm_;
  Device::Updater update_;
  Averager move_average_;  // empty without an average
  // Kept for their memory.
  std::vector<const std::byte*> terms_;
  std::vector<int64_t> chosen_;
};

}  // namespace sortie
