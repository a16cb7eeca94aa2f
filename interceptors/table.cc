#include "interceptors/table.h"

#include <fmt/core.h>
#include <glog/logging.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "proto/views.h"
#include "runtime/tables/table_store.h"
#include "runtime/update_rule.h"

namespace sortie {
namespace {

using Choice = TableStore::Choice;
using Version = TableStore::Version;

// The index of the first empty queue, or their number.
template <typename Queue>
int first_missing(const std::vector<Queue>& queues) {
  const auto empty = std::ranges::find_if(queues, [](const Queue& queue) { return queue.empty(); });
  return static_cast<int>(empty - queues.begin());
}

}  // namespace

TableInterceptor::TableInterceptor(const plan::Plan& plan, int index, TableStore& store, Post& post)
    : plan_(plan),
      index_(index),
      rank_(plan.tables().tables(index).rank()),
      store_(store),
      post_(post),
      requests_(mesh_of(plan).size()),
      queries_(requests_.size()),
      gradients_(requests_.size()),
      norms_(plan.tables().tables_size()),
      pushed_(requests_.size()) {}

void TableInterceptor::start(int64_t steps_done) {
  updated_ = steps_done;
}

void TableInterceptor::receive(Parcel parcel) {
  const Parcel::Header header = parcel.header();
  switch (header.kind) {
    case Parcel::Kind::kRequest:
      requests_.at(header.from).push_back({std::move(parcel)});
      break;
    case Parcel::Kind::kQuery:
      queries_.at(header.from).push_back(std::move(parcel));
      break;
    case Parcel::Kind::kGradients:
      if (VLOG_IS_ON(3)) {
        trace(fmt::format("receives the gradients of step {} from rank {}: {} bytes", header.step,
                          header.from, parcel.bytes().size()));
      }
      gradients_.at(header.from).push_back(std::move(parcel));
      break;
    case Parcel::Kind::kCommit:
      commits_.push_back(parcel.get<Commit>());
      break;
    case Parcel::Kind::kNorm:
      norms_.at(header.from - plan_.tables().tables(0).rank()).push_back(parcel.get<double>());
      break;
    default:
      throw std::logic_error("a table got a parcel that is not for it");
  }
  do {
    answer_requests();
    answer_queries();
  } while (sum() || update());
}

bool TableInterceptor::sum() {
  if (summed_ || first_missing(gradients_) < std::ssize(gradients_)) return false;
  for (size_t rank = 0; rank < pushed_.size(); ++rank) pushed_[rank] = &gradients_[rank].front();
  const double squared_norm = store_.sum_gradients(pushed_);
  for (std::deque<Parcel>& queue : gradients_) queue.pop_front();
  norms_[index_].push_back(squared_norm);
  for (const plan::Tables::Table& other : plan_.tables().tables()) {
    if (other.rank() == rank_) continue;
    Parcel norm(post_.pool(), {Parcel::Kind::kNorm, rank_, updated_ + 1});
    norm.put(squared_norm);
    post_.send(other.rank(), std::move(norm));
  }
  summed_ = true;
  return true;
}

// All tables have the same numbers, so either all update or none does. The job ends after a step
// that does not, so its gradients need no clearing.
bool TableInterceptor::update() {
  if (!summed_ || commits_.empty() || first_missing(norms_) < std::ssize(norms_)) return false;
  const Commit commit = commits_.front();
  commits_.pop_front();
  squared_norm_ = 0;
  for (std::deque<double>& norms : norms_) {
    squared_norm_ += norms.front();
    norms.pop_front();
  }
  const bool applies = !commit.discard && std::isfinite(squared_norm_);
  if (applies) {
    store_.update({updated_ + 1, commit.lr,
                   gradient_scale(plan_.optimizer(), commit.normalization, squared_norm_)});
  }
  if (VLOG_IS_ON(3)) trace(applies ? "updates" : "skips the update");
  ++updated_;
  summed_ = false;
  return true;
}

void TableInterceptor::answer_requests() {
  const int staleness = plan_.tables().staleness();
  for (int rank = 0; rank < std::ssize(requests_); ++rank) {
    for (std::deque<Request>& queue = requests_[rank]; !queue.empty(); queue.pop_front()) {
      Request& request = queue.front();
      const int64_t step = request.parcel.header().step;
      const bool is_due = step - 1 - staleness <= updated_;
      // Stale values have whole steps in which to travel, and need no head start.
      if (!is_due && (request.sent_early || staleness > 0 || store_.rows().empty())) break;
      Parcel reply(post_.pool(),
                   {is_due ? Parcel::Kind::kValues : Parcel::Kind::kEarlyRows, rank_, step},
                   store_.row_bytes(request.parcel) + (is_due ? store_.dense_bytes(rank) : 0));
      if (is_due) {
        reply.put(squared_norm_);
        store_.put_dense(reply, rank, Version::kLive);
      }
      request.parcel.rewind();
      store_.put_rows(reply, request.parcel, Version::kLive,
                      !is_due              ? Choice::kEarly
                      : request.sent_early ? Choice::kLate
                                           : Choice::kAll);
      if (VLOG_IS_ON(3)) {
        trace(fmt::format("sends rank {} {} for step {}: {} bytes", rank,
                          is_due ? "the values" : "rows ahead", step, reply.bytes().size()));
      }
      post_.send(rank, std::move(reply));
      if (is_due) continue;
      request.sent_early = true;
      break;
    }
  }
}

// The rank that asks has not pushed the next gradients, so the table cannot be past that step.
void TableInterceptor::answer_queries() {
  for (int rank = 0; rank < std::ssize(queries_); ++rank) {
    std::deque<Parcel>& queue = queries_[rank];
    for (; !queue.empty() && queue.front().header().step <= updated_; queue.pop_front()) {
      Parcel& request = queue.front();
      const auto query = request.get<Query>();
      const Version version = query.averaged ? Version::kAveraged : Version::kLive;
      Parcel reply(post_.pool(), {Parcel::Kind::kAnswer, rank_, updated_},
                   store_.row_bytes(request) + (query.dense ? store_.dense_bytes(rank) : 0));
      reply.put(query);
      if (query.dense) store_.put_dense(reply, rank, version);
      store_.put_rows(reply, request, version, Choice::kAll);
      if (VLOG_IS_ON(3)) {
        trace(fmt::format("answers a query of rank {}: {} bytes", rank, reply.bytes().size()));
      }
      post_.send(rank, std::move(reply));
    }
  }
}

std::string TableInterceptor::describe_wait() const {
  const std::string awaited =
      !summed_           ? fmt::format("the gradients of rank {}", first_missing(gradients_))
      : commits_.empty() ? "the ranks to end the step"
                         : fmt::format("the norm of table {}", first_missing(norms_));
  return fmt::format("table {} waits for {}", index_, awaited);
}

void TableInterceptor::trace(const std::string& text) const {
  VLOG(3) << fmt::format("[rank {}, step {}] interceptor table {} {}", rank_, updated_ + 1, index_,
                         text);
}

}  // namespace sortie
