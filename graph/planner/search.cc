#include "graph/planner/search.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "graph/planner/prediction.h"
#include "graph/print/print.h"
#include "graph/schedules/rules.h"
#include "proto/views.h"
#include "sortie/errors.h"

namespace sortie {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr int kMostMicroBatches = 1024;
// Bounds the search's time: a Plan takes about as long to build as it has lane entries.
constexpr int64_t kMostLaneEntries = 5'000'000;
// Moving cuts has as many again, and is not tried on a layout that needs this many times too much.
constexpr int64_t kHopelessExcess = 2;
// Cuts of its own must gain this much over the builder's to be worth a flag.
constexpr double kLeastGain = 0.01;

// All with that many ranks.
std::vector<Degrees> meshes_of(int ranks) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= ranks; ++divisor) {
    if (ranks % divisor == 0) divisors.push_back(divisor);
  }
  std::vector<Degrees> meshes(1);
  for (const Axis axis : kAxes) {
    for (Degrees mesh : std::exchange(meshes, {})) {
      const int left = ranks / mesh.size();
      for (const int degree : divisors) {
        mesh[axis] = degree;
        if (axis == kAxes.back() ? degree == left : left % degree == 0) meshes.push_back(mesh);
      }
    }
  }
  return meshes;
}

template <typename Value>
bool allows(const std::optional<Value>& fixed, const Value& value) {
  return !fixed || *fixed == value;
}

auto family_of(const JobLayout& layout) {
  return std::tie(layout.degrees, layout.schedule, layout.chunks);
}

class Search {
 public:
  Search(const JobOutline& job, const CostModel& costs, const SearchRequest& request)
      : job_(job), costs_(costs), request_(request) {}

  SearchResult run() && {
    for (const Degrees& mesh : meshes()) {
      for (JobLayout layout : schedules(mesh)) {
        for (const int micro_batches : micro_batch_counts(mesh)) {
          layout.micro_batches = micro_batches;
          add_candidate(layout);
        }
      }
    }
    std::ranges::stable_sort(candidates_, {}, &Candidate::guess_ms);
    for (const Candidate& candidate : candidates_) {
      if (candidate.least_ms >= time_to_beat(candidate.layout)) continue;
      result_.exhaustive = lane_entries_ < kMostLaneEntries;
      if (!result_.exhaustive) break;
      consider(candidate.layout);
    }
    if (result_.best.empty()) refuse();
    for (Proposal& proposal : result_.best) drop_needless_cuts(proposal);
    std::ranges::stable_sort(result_.best, {}, &Proposal::step_ms);
    result_.considered = static_cast<int>(candidates_.size());
    return std::move(result_);
  }

 private:
  struct Candidate {
    JobLayout layout;
    double least_ms = 0;  // if no rank ever waited
    double guess_ms = 0;  // only orders the search
  };

  // Unless the user fixes them, either all replicas share out the update, or none do.
  bool is_worth_trying(const Degrees& mesh) const {
    Axes fixed;
    for (const Axis axis : kAxes) {
      if (!allows(request_.degrees[axis], mesh[axis])) return false;
      if (request_.degrees[axis]) fixed = fixed | axis;
    }
    const int updaters = mesh.size(group::kUpdaters);
    return (mesh.shards() == 1 || job_.splits_over_mp || fixed.contains(group::kShards)) &&
           (updaters == 1 || (job_.training && updaters == mesh.replicas()) ||
            !(fixed & group::kReplicas).empty());
  }

  // The simplest first, as those win a tie.
  std::vector<Degrees> meshes() const {
    std::vector<Degrees> meshes = meshes_of(request_.ranks);
    std::erase_if(meshes, [&](const Degrees& mesh) { return !is_worth_trying(mesh); });
    std::ranges::stable_sort(meshes, {}, [](const Degrees& mesh) {
      return std::tuple(mesh.shards(), mesh.stages(), mesh.size(group::kUpdaters));
    });
    return meshes;
  }

  // gpipe is never faster than 1f1b, and auto makes a search of its own for each Plan.
  std::vector<JobLayout> schedules(const Degrees& mesh) const {
    std::vector<JobLayout> layouts;
    for (const NamedSchedule& schedule : named_schedules()) {
      const std::string name(schedule.name);
      const bool useful = name == "1f1b" ||
                          (job_.training && mesh.stages() > 1 && name != "gpipe" && name != "auto");
      if (request_.schedule ? *request_.schedule != name : !useful) continue;
      const JobLayout layout{mesh, name, request_.chunks.value_or(schedule.usual_chunks)};
      const int64_t stages = int64_t{layout.degrees.stages()} * layout.chunks;
      if (stages >= 1 && stages <= std::ssize(job_.tasks) && allows(request_.cut_stages, stages)) {
        layouts.push_back(layout);
      }
    }
    return layouts;
  }

  int64_t replica_rows(const Degrees& mesh) const {
    return divide_up(job_.batch_size, mesh.replicas());
  }

  std::set<int> micro_batch_counts(const Degrees& mesh) const {
    if (request_.micro_batches) return {*request_.micro_batches};
    const int replicas = mesh.replicas();
    if (job_.all_micro_batches) {
      if (*job_.all_micro_batches % replicas != 0) return {};
      return {*job_.all_micro_batches / replicas};
    }
    std::set<int> counts{1};
    for (int count = 2; count <= std::min<int64_t>(replica_rows(mesh), kMostMicroBatches);
         ++count) {
      if (replica_rows(mesh) % count == 0 || (count & (count - 1)) == 0) counts.insert(count);
    }
    return counts;
  }

  std::vector<double> task_costs(const JobLayout& layout) const {
    const double rows = static_cast<double>(replica_rows(layout.degrees)) / layout.micro_batches;
    std::vector<double> costs;
    costs.reserve(job_.tasks.size());
    for (const std::string& task : job_.tasks) {
      costs.push_back(costs_.task(task, rows, layout.degrees.shards()).total());
    }
    return costs;
  }

  void add_candidate(const JobLayout& layout) {
    const std::vector<double> costs = task_costs(layout);
    const double stage_ms =
        std::max(std::ranges::max(costs),
                 std::accumulate(costs.begin(), costs.end(), 0.0) / layout.degrees.stages());
    const double least_ms = stage_ms * layout.micro_batches;
    const int ramps = layout.chunks * (find_schedule(layout.schedule)->splits_backward ? 3 : 1);
    candidates_.push_back(
        {layout, least_ms, least_ms + stage_ms * (layout.degrees.stages() - 1) / ramps});
  }

  double time_to_beat(const JobLayout& layout) const {
    for (const Proposal& proposal : result_.best) {
      if (family_of(proposal.layout) == family_of(layout)) return proposal.step_ms;
    }
    return result_.best.size() < request_.wanted ? kNever : result_.best.back().step_ms;
  }

  // None where the split is not the search's to choose.
  std::vector<size_t> even_cuts_for(const JobLayout& layout) const {
    if (job_.pinned || request_.cut_stages) return {};
    return even_cuts(task_costs(layout),
                     static_cast<size_t>(layout.degrees.stages()) * layout.chunks);
  }

  JobLayout cut_at(JobLayout layout, const std::vector<size_t>& cuts) const {
    // --cuts is a comma list.
    const auto has_comma = [](const std::string& name) {
      return name.find(',') != std::string::npos;
    };
    for (const size_t task : cuts) layout.cuts.push_back(job_.tasks[task]);
    if (std::ranges::any_of(layout.cuts, has_comma)) layout.cuts.clear();
    return layout;
  }

  std::optional<Proposal> predict(const JobLayout& layout, int64_t& lane_entries) {
    try {
      const auto [plan, bytes] = request_.build(layout);
      for (const plan::Lane& lane : plan.graphs(0).lanes()) lane_entries += lane.order_size();
      if (const auto warning = schedule_warning(plan, layout.schedule)) throw InputError(*warning);
      return Proposal{layout, predict_step_ms(plan, costs_), bytes};
    } catch (const InputError& error) {
      if (refusal_.empty()) refusal_ = error.what();
      return std::nullopt;
    }
  }

  bool fits(const Proposal& proposal) const {
    return !request_.memory || proposal.bytes <= *request_.memory;
  }

  // Recomputing and uneven splits only ever cost time, so they are for when memory is short.
  void consider(JobLayout layout) {
    const std::vector<size_t> cuts = even_cuts_for(layout);
    for (const bool recompute : {false, true}) {
      const bool usual = !recompute || job_.training;
      if (!allows(request_.recompute, recompute) || (!usual && !request_.recompute)) continue;
      layout.recompute = recompute;
      const std::optional<Proposal> even = offer(cut_at(layout, cuts), lane_entries_);
      if (!even || fits(*even)) return;
      if (cuts.empty()) continue;
      offer(layout, lane_entries_);
      move_cuts_until_it_fits(layout, cuts, even->bytes);
    }
  }

  // Moves a cut by one task at a time, while that relieves the fullest rank.
  void move_cuts_until_it_fits(const JobLayout& layout, std::vector<size_t> cuts, int64_t bytes) {
    const int64_t memory = request_.memory.value_or(bytes);
    if (bytes / kHopelessExcess > memory) return;
    const size_t moves = 2 * cuts.size();
    for (size_t move = 0, failed = 0; failed < moves && bytes > memory; move = (move + 1) % moves) {
      if (moving_entries_ >= kMostLaneEntries) return;
      ++failed;
      std::vector<size_t> moved = cuts;
      moved[move / 2] = move % 2 == 0 ? cuts[move / 2] - 1 : cuts[move / 2] + 1;
      const bool empties_a_stage =
          moved.front() == 0 || moved.back() == job_.tasks.size() ||
          std::ranges::adjacent_find(moved, std::greater_equal()) != moved.end();
      if (empties_a_stage) continue;
      const std::optional<Proposal> proposal = offer(cut_at(layout, moved), moving_entries_);
      if (!proposal || proposal->bytes >= bytes) continue;
      cuts = moved;
      bytes = proposal->bytes;
      failed = 0;
    }
  }

  // Keeps the layout if it fits and is among the best.
  std::optional<Proposal> offer(const JobLayout& layout, int64_t& lane_entries) {
    std::optional<Proposal> proposal = predict(layout, lane_entries);
    if (!proposal) return proposal;
    least_bytes_ = std::min(least_bytes_.value_or(proposal->bytes), proposal->bytes);
    if (!fits(*proposal) || proposal->step_ms >= time_to_beat(layout)) return proposal;
    std::vector<Proposal>& best = result_.best;
    std::erase_if(best,
                  [&](const Proposal& old) { return family_of(old.layout) == family_of(layout); });
    best.insert(std::ranges::upper_bound(best, proposal->step_ms, {}, &Proposal::step_ms),
                *proposal);
    best.resize(std::min(best.size(), request_.wanted));
    return proposal;
  }

  void drop_needless_cuts(Proposal& proposal) {
    if (proposal.layout.cuts.empty()) return;
    JobLayout layout = proposal.layout;
    layout.cuts.clear();
    const std::optional<Proposal> plain = predict(layout, lane_entries_);
    if (plain && fits(*plain) && plain->step_ms <= proposal.step_ms * (1 + kLeastGain)) {
      proposal = *plain;
    }
  }

  [[noreturn]] void refuse() const {
    if (least_bytes_ && request_.memory) {
      throw InputError(fmt::format(
          "no layout on {} fits in {} a rank: the smallest needs {} ({} bytes). Use more ranks, "
          "more memory or a smaller batch_size.",
          counted(request_.ranks, "rank"), format_bytes(*request_.memory),
          format_bytes(*least_bytes_), *least_bytes_));
    }
    throw InputError(fmt::format(
        "the job has no layout on {}{}", counted(request_.ranks, "rank"),
        refusal_.empty() ? " that agrees with the flags. Leave some out, or change --ranks."
                         : ". The likeliest is refused: " + refusal_));
  }

  const JobOutline& job_;
  const CostModel& costs_;
  const SearchRequest& request_;
  std::vector<Candidate> candidates_;
  SearchResult result_;
  int64_t lane_entries_ = 0;
  int64_t moving_entries_ = 0;
  std::optional<int64_t> least_bytes_;
  std::string refusal_;
};

}  // namespace

JobOutline outline_of(const plan::Plan& plan) {
  JobOutline job{.batch_size = std::max<int64_t>(1, plan.batch_size()),
                 .training = plan.has_optimizer(),
                 .pinned = std::ranges::any_of(plan.tasks(), &plan::Task::pinned),
                 .splits_over_mp = std::ranges::any_of(plan.params(), &plan::Param::has_split)};
  for (const plan::Node& node : plan.graphs(0).nodes()) {
    if (node.role() != plan::Node::FORWARD) continue;
    for (const int task : node.tasks()) job.tasks.push_back(plan.tasks(task).name());
    if (node.type() == Task::AMPLIFIER) {
      job.all_micro_batches = plan.micro_batches() * replicas_of(plan);
    }
  }
  return job;
}

SearchResult search_layouts(const JobOutline& job, const CostModel& costs,
                            const SearchRequest& request) {
  return Search(job, costs, request).run();
}

// Minimizes the sum of the parts' squares. Unlike the largest part alone, that evens out the rest.
std::vector<size_t> even_cuts(const std::vector<double>& costs, size_t parts) {
  std::vector<double> sums{0};
  for (const double cost : costs) sums.push_back(sums.back() + cost);
  std::vector<double> least{0};  // by the number of items in the parts so far
  least.resize(sums.size(), kNever);
  std::vector<std::vector<size_t>> starts(parts, std::vector<size_t>(sums.size()));
  for (size_t part = 0; part < parts; ++part) {
    std::vector<double> next(sums.size(), kNever);
    for (size_t end = part + 1; end < sums.size(); ++end) {
      for (size_t start = part; start < end; ++start) {
        const double load = sums[end] - sums[start];
        if (least[start] + load * load >= next[end]) continue;
        next[end] = least[start] + load * load;
        starts[part][end] = start;
      }
    }
    least = std::move(next);
  }
  std::vector<size_t> cuts(parts - 1);
  for (size_t part = parts - 1, end = costs.size(); part > 0; --part) {
    cuts[part - 1] = end = starts[part][end];
  }
  return cuts;
}

}  // namespace sortie
