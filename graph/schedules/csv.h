// The schedule files of torch.distributed.pipelining: a row of actions for each stage.
#pragma once

#include <string>
#include <string_view>

#include "graph/schedules/schedule.h"

namespace sortie {

bool is_schedule_file(std::string_view name);  // rather than the name of a schedule

// Checks that the text has every action once, and cannot deadlock. `path` names the schedule.
// Throws InputError with the row and the column.
ScheduleChoice schedule_from_csv(std::string_view text, const std::string& path);

// Empty cells keep each action to the right of those that it needs.
std::string schedule_to_csv(const Pipeline& pipeline, const StageActions& actions);

}  // namespace sortie
