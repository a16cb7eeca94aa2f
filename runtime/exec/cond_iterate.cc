#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "proto/views.h"
#include "runtime/exec/cond.h"

namespace sortie {
namespace {

// Of a tensor without rows, the one "row" is all of it.
void copy_row(const Shelf& shelf, const Tensor& from, int64_t from_row, const Tensor& to,
              int64_t to_row) {
  const size_t bytes =
      shelf.has_rows() ? from.shape.elements(1) * size_of(from.dtype) : from.bytes();
  std::memcpy(static_cast<std::byte*>(to.data) + to_row * bytes,
              static_cast<const std::byte*>(from.data) + from_row * bytes, bytes);
}

class Iteration {
 public:
  explicit Iteration(const ActionSite& site)
      : loop_(site.graph.loop()),
        plan_(site.rank.plan),
        shelves_(site.rank.shelves),
        slots_(loop_.slots()) {}

  int64_t operator()() {
    Slot& slot = slots_[turn_];
    turn_ = (turn_ + 1) % slots_.size();
    if (slot.micro_batch != kEmpty) take_back(slot);
    if (slot.micro_batch == kEmpty && started_ < plan_.micro_batches()) start(slot);
    for (const Carry& carry : loop_.carries()) send_out(slot, carry);

    const int unfinished = plan_.micro_batches() - finished_;
    if (unfinished == 0) started_ = finished_ = 0;
    return unfinished;
  }

 private:
  using Carry = plan::Loop::Carry;
  static constexpr int kEmpty = -1;

  struct Row {
    int64_t home = 0;   // in its micro-batch
    int64_t place = 0;  // in what came back
  };
  struct Slot {
    int micro_batch = kEmpty;
    int64_t iterations = 0;
    std::vector<Row> rows;  // that are still in the loop
  };

  int64_t rows_of(int micro_batch) const {
    const Carry* seen = nullptr;
    int64_t rows = 0;
    for (const Carry& carry : loop_.carries()) {
      if (!shelves_[carry.first()].has_rows()) continue;
      const int64_t own = shelves_[carry.first()].at(micro_batch).shape[0];
      if (seen != nullptr && own != rows) {
        throw RunError(fmt::format(
            "loop {} gets {} of {} and {} of {}, as an operator before it dropped rows. Pass both "
            "through that.",
            quote(loop_.name()), counted(rows, "row"), quote(plan_.shelves(seen->first()).name()),
            own, quote(plan_.shelves(carry.first()).name())));
      }
      seen = &carry;
      rows = own;
    }
    return rows;
  }

  void start(Slot& slot) {
    slot.micro_batch = started_++;
    slot.iterations = 0;
    slot.rows.resize(rows_of(slot.micro_batch));
    for (int64_t row = 0; row < std::ssize(slot.rows); ++row) slot.rows[row].home = row;
    for (const Carry& carry : loop_.carries()) {
      if (carry.has_last()) shelves_[carry.last()].resize(slot.micro_batch, std::ssize(slot.rows));
    }
  }

  void take_back(Slot& slot) {
    const Shelf* until = loop_.has_until() ? &shelves_[loop_.until()] : nullptr;
    const auto says_stop = [&](int64_t row) { return until->at(0).values<uint8_t>()[row] != 0; };
    const bool by_row = until != nullptr && until->has_rows();
    const bool all_stop = ++slot.iterations == loop_.max_iterations() ||
                          (until != nullptr && !by_row && says_stop(0));

    size_t staying = 0;
    for (int64_t place = 0; place < std::ssize(slot.rows); ++place) {
      const Row row{slot.rows[place].home, place};
      if (all_stop || (by_row && says_stop(place))) {
        leave(slot, row, true);
      } else {
        slot.rows[staying++] = row;
      }
    }
    slot.rows.resize(staying);
    if (!all_stop && !(by_row && staying == 0)) return;
    leave(slot, {}, false);
    slot.micro_batch = kEmpty;
    ++finished_;
  }

  // Writes the last values of the carries that have rows, or of those that have none.
  void leave(const Slot& slot, const Row& row, bool with_rows) {
    for (const Carry& carry : loop_.carries()) {
      if (!carry.has_last() || shelves_[carry.last()].has_rows() != with_rows) continue;
      const Shelf& last = shelves_[carry.last()];
      copy_row(last, shelves_[carry.next()].at(0), row.place, last.at(slot.micro_batch), row.home);
    }
  }

  void send_out(const Slot& slot, const Carry& carry) {
    Shelf& current = shelves_[carry.current()];
    const Tensor to = current.resize(0, std::ssize(slot.rows));
    if (slot.micro_batch == kEmpty) {
      std::ranges::fill(to.values<std::byte>(), std::byte{0});
      return;
    }
    const bool changed = carry.has_next() && slot.iterations > 0;
    const Tensor from =
        changed ? shelves_[carry.next()].at(0) : shelves_[carry.first()].at(slot.micro_batch);
    if (!current.has_rows()) return copy_row(current, from, 0, to, 0);
    for (int64_t i = 0; i < std::ssize(slot.rows); ++i) {
      copy_row(current, from, changed ? slot.rows[i].place : slot.rows[i].home, to, i);
    }
  }

  const plan::Loop& loop_;
  const plan::Plan& plan_;
  std::vector<Shelf>& shelves_;
  std::vector<Slot> slots_;
  size_t turn_ = 0;
  int started_ = 0;  // micro-batches of this step
  int finished_ = 0;
};

}  // namespace

CondPolicy iterate_micro_batches(const ActionSite& site) {
  return Iteration(site);
}

}  // namespace sortie
