#include <algorithm>
#include <array>

#include "graph/schedules/rules.h"

namespace sortie {
namespace {

constexpr std::array kSchedules{
    NamedSchedule{.name = "gpipe", .rule = gpipe},
    NamedSchedule{.name = "1f1b", .rule = one_forward_one_backward},
    NamedSchedule{.name = "interleaved",
                  .rule = interleaved,
                  .layout = NamedSchedule::kRoundRobin,
                  .usual_chunks = 2,
                  .takes_other_chunks = true},
    NamedSchedule{.name = "zb-h1", .rule = zero_bubble_h1, .splits_backward = true},
    NamedSchedule{.name = "zb-h2", .rule = zero_bubble_h2, .splits_backward = true},
    NamedSchedule{.name = "zb-v",
                  .rule = zero_bubble_v,
                  .splits_backward = true,
                  .layout = NamedSchedule::kV,
                  .usual_chunks = 2},
    NamedSchedule{
        .name = "auto", .rule = nullptr, .splits_backward = true, .takes_other_chunks = true},
};

}  // namespace

std::vector<int> NamedSchedule::lay_out(int stages, int chunks_per_stage) const {
  const bool turns_back = layout != kRoundRobin && chunks_per_stage == 2;
  std::vector<int> stage_of_chunk;
  for (int lap = 0; lap < chunks_per_stage; ++lap) {
    for (int i = 0; i < stages; ++i) {
      stage_of_chunk.push_back(turns_back && lap == 1 ? stages - 1 - i : i);
    }
  }
  return stage_of_chunk;
}

std::span<const NamedSchedule> named_schedules() {
  return kSchedules;
}

const NamedSchedule* find_schedule(std::string_view name) {
  for (const NamedSchedule& schedule : kSchedules) {
    if (schedule.name == name) return &schedule;
  }
  return nullptr;
}

std::vector<std::string> schedule_names() {
  std::vector<std::string> names(kSchedules.size());
  std::ranges::transform(kSchedules, names.begin(), &NamedSchedule::name);
  return names;
}

}  // namespace sortie
