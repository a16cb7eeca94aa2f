#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "runtime/tables/parcel.h"

namespace sortie {

namespace plan {
class Plan;
}
class TableStore;

// The behavior of a table's actor. It records each parcel, and then does whatever became possible:
//
// 1. With the gradients of all ranks, it sums them and tells the other tables its squared norm.
// 2. With all tables' norms and the step's commit, it updates.
// 3. It answers a request for step s with the values after update s - 1 - staleness.
//
// A rank asks for those values before it pushes that update's gradients, so no request is late. All
// sums go by rank and by table, so the order in which parcels arrive changes no bit.
class TableInterceptor {
 public:
  TableInterceptor(const plan::Plan& plan, int index, TableStore& store, Post& post);

  // Before any parcel.
  void start(int64_t steps_done);
  void receive(Parcel parcel);

  // The last step that it is done with.
  int64_t updated() const { return updated_; }
  // A sentence.
  std::string describe_wait() const;

 private:
  struct Request {
    Parcel parcel;
    bool sent_early = false;
  };

  bool sum();
  bool update();
  void answer_requests();
  void answer_queries();
  void trace(const std::string& text) const;

  const plan::Plan& plan_;
  int index_;
  int rank_;
  TableStore& store_;
  Post& post_;
  // By rank of the mesh, each in the order of its steps.
  std::vector<std::deque<Request>> requests_;
  std::vector<std::deque<Parcel>> queries_;
  std::vector<std::deque<Parcel>> gradients_;
  std::vector<std::deque<double>> norms_;  // by table
  std::deque<Commit> commits_;
  std::vector<Parcel*> pushed_;

  int64_t updated_ = 0;
  double squared_norm_ = 0;  // of that step, over all tables
  bool summed_ = false;      // the next step's gradients
};

}  // namespace sortie
