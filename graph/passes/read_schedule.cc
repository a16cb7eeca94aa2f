#include "graph/passes/read_schedule.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "graph/load/text_file.h"
#include "graph/passes/settings.h"
#include "graph/schedules/csv.h"
#include "graph/schedules/playback.h"
#include "graph/schedules/rules.h"
#include "sortie/job.pb.h"

namespace sortie {
namespace {

constexpr int kMostChunks = 256;
constexpr int64_t kMostVisits = 1 << 23;  // of a micro-batch to a virtual stage, in a step

ScheduleChoice read_named(const Schedule& given, int stages, const SourceMap& map) {
  const std::string name = given.has_name() ? given.name() : "1f1b";
  const NamedSchedule* const named = find_schedule(name);
  if (named == nullptr) {
    map.fail("schedule.name",
             fmt::format("unknown schedule {}.{}", quote(name), suggest(name, schedule_names())));
  }
  const int chunks = given.has_chunks() ? given.chunks() : named->usual_chunks;
  if (chunks != named->usual_chunks && !named->takes_other_chunks) {
    map.fail("schedule.chunks",
             fmt::format("schedule.chunks is {}, but must be {} under {}. Use interleaved or auto "
                         "for other counts.",
                         chunks, named->usual_chunks, name));
  }
  check_between("schedule.chunks", chunks, 1, kMostChunks, map);
  if (given.has_micro_batches()) {
    check_between("schedule.micro_batches", given.micro_batches(), 1, kMostMicroBatches, map);
  }
  const int64_t virtual_stages = int64_t{stages} * chunks;
  if (virtual_stages * std::max(given.micro_batches(), 1) > kMostVisits) {
    map.fail("schedule.micro_batches",
             fmt::format("a step would have over {} forward passes through its {}. Use fewer "
                         "micro-batches or stages.",
                         kMostVisits, counted(virtual_stages, "virtual stage")));
  }
  return {.name = name,
          .stage_of_chunk = named->lay_out(stages, chunks),
          .splits_backward = named->splits_backward,
          .max_in_flight = name == "auto" ? 2 * stages : 0};
}

}  // namespace

ScheduleChoice read_schedule(const Schedule& given, int stages, const SourceMap& map) {
  ScheduleChoice choice = is_schedule_file(given.name()) ? read_schedule_file(given.name())
                                                         : read_named(given, stages, map);
  if (given.has_max_in_flight()) {
    check_between("schedule.max_in_flight", given.max_in_flight(), 1, kMostMicroBatches, map);
    choice.max_in_flight = given.max_in_flight();
  }
  if (!given.cuts().empty() && given.cuts_size() != choice.chunks() - 1) {
    map.fail("schedule.cuts[0]",
             fmt::format("the cuts name {}, but a pipeline of {} needs {}: the first task of each "
                         "but the first.",
                         counted(given.cuts_size(), "task"),
                         counted(choice.chunks(), "virtual stage"), choice.chunks() - 1));
  }
  return choice;
}

void check_in_flight(const ScheduleChoice& choice, const Pipeline& pipeline, const SourceMap& map) {
  if (choice.max_in_flight == 0 || choice.name == "auto") return;
  const std::vector<double> peaks = peak_in_flight(pipeline, actions_for(choice, pipeline));
  const auto peak = std::ranges::max_element(peaks);
  if (*peak <= choice.max_in_flight) return;
  map.fail("schedule.max_in_flight",
           fmt::format("under {}, stage {} holds {} of {}, and the limit is {}. Raise it, or use "
                       "the schedule auto, which keeps to any limit.",
                       printable(followed_schedule(choice, pipeline)), peak - peaks.begin(),
                       std::ceil(*peak), counted(pipeline.micro_batches, "micro-batch"),
                       choice.max_in_flight));
}

ScheduleChoice read_schedule_file(const std::string& path) {
  return schedule_from_csv(decode_text(read_small_file(path, "schedule file"), path), path);
}

int usual_micro_batches(int stages) {
  return stages == 1 ? 1 : 4 * stages;
}

}  // namespace sortie
