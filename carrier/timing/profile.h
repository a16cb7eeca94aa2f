#pragma once

#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/mesh.h"
#include "carrier/timing/histogram.h"
#include "carrier/timing/job_step.h"

namespace sortie {

timing::Shape shape_of_job(const plan::Plan& plan);
Degrees degrees_of(const timing::Shape& shape);

// Sums over timed steps. Its size does not depend on their number.
class Profile {
 public:
  explicit Profile(const plan::Plan& plan) : plan_(plan) {}

  // The first step touches all memory for the first time, so it counts only until another comes.
  void add(const JobStep& step);
  bool empty() const { return sums_.steps == 0; }

  // Without the diagnosis.
  timing::Timings timings() const;

 private:
  // All times are in nanoseconds.
  struct RankSums {
    std::array<int64_t, timing::Activity_ARRAYSIZE> times{};
    int64_t rows = 0;
    int64_t link_delay = 0;
    int64_t without_core = 0;
  };
  struct LinkSums {
    int64_t transfers = 0;
    int64_t bytes = 0;
    int64_t delay = 0;
    Histogram latency;
  };
  struct Sums {
    int64_t steps = 0;
    double time = 0;
    std::vector<RankSums> ranks;
    std::vector<std::array<int64_t, timing::TimedStep::Kind_ARRAYSIZE>> forward;  // by task
    std::vector<std::array<int64_t, timing::TimedStep::Kind_ARRAYSIZE>> backward;
    std::map<std::pair<int, int>, LinkSums> links;
    int64_t reduction = 0;
    std::optional<int64_t> least_reduction;
    timing::Timings::Timeline typical;
  };

  int64_t add_rank(int rank, const RankStep& step);
  void add_pipeline(int first_rank, const JobStep& step);
  void write_ranks(timing::Timings& timings) const;
  void write_tasks(timing::Timings& timings) const;
  void write_links(timing::Timings& timings) const;
  double per_step(int64_t sum) const;
  double ms_per_step(int64_t nanoseconds) const;

  const plan::Plan& plan_;
  int64_t added_ = 0;
  Sums sums_;
};

}  // namespace sortie
