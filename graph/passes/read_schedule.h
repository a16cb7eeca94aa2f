#pragma once

#include <string>

#include "graph/ir/source_map.h"
#include "graph/schedules/schedule.h"

namespace sortie {

class Schedule;

inline constexpr int kMostMicroBatches = 1 << 16;

// Checks a job's schedule, and lays its virtual stages out. A file brings its own number of stages
// and of micro-batches, whatever the job says. Throws InputError.
ScheduleChoice read_schedule(const Schedule& given, int stages, const SourceMap& map);

// Only auto can adapt to max_in_flight. Any other schedule keeps to it or is refused.
void check_in_flight(const ScheduleChoice& choice, const Pipeline& pipeline, const SourceMap& map);

ScheduleChoice read_schedule_file(const std::string& path);

// Enough to keep the bubble of 1F1B under a fifth of the step.
int usual_micro_batches(int stages);

}  // namespace sortie
