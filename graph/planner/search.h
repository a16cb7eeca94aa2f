// Finds the fastest ways to lay a job out on a number of ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/mesh.h"
#include "graph/planner/cost_model.h"
#include "sortie/plan.pb.h"

namespace sortie {

struct JobLayout {
  Degrees degrees;
  std::string schedule = "1f1b";
  int chunks = 1;
  int micro_batches = 1;
  bool recompute = false;
  std::vector<std::string> cuts;  // empty: wherever the builder cuts
};

// What the search needs to know of a job.
struct JobOutline {
  std::vector<std::string> tasks;  // in the order in which they run
  int64_t batch_size = 1;
  bool training = false;
  bool pinned = false;
  bool splits_over_mp = false;
  // Set if amplifiers count the micro-batches: their number over all replicas.
  std::optional<int> all_micro_batches;
};

JobOutline outline_of(const plan::Plan& plan);

struct BuiltLayout {
  plan::Plan plan;
  int64_t bytes = 0;  // of the rank that needs most
};

struct SearchRequest {
  int ranks = 1;  // of the mesh
  std::optional<int64_t> memory;
  size_t wanted = 5;

  // What the user has fixed.
  PerAxis<std::optional<int>> degrees;
  std::optional<int> chunks, micro_batches;
  std::optional<std::string> schedule;
  std::optional<bool> recompute;
  std::optional<int64_t> cut_stages;  // the virtual stages of the user's own cuts

  // Throws InputError for a layout that the job does not allow.
  std::function<BuiltLayout(const JobLayout&)> build;
};

struct Proposal {
  JobLayout layout;
  double step_ms = 0;
  int64_t bytes = 0;  // of the rank that needs most
};

struct SearchResult {
  std::vector<Proposal> best;  // fastest first, and one for each mesh and schedule
  int considered = 0;
  bool exhaustive = true;  // each layout was either predicted or could not win
};

// Throws InputError if no layout is possible, or none fits.
SearchResult search_layouts(const JobOutline& job, const CostModel& costs,
                            const SearchRequest& request);

// The first item of each part but the first, such that the parts' sums are as even as can be.
std::vector<size_t> even_cuts(const std::vector<double>& costs, size_t parts);

}  // namespace sortie
