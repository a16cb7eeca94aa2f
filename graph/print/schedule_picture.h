// A played schedule, for people and tools.
#pragma once

#include <string>

#include "graph/schedules/playback.h"

namespace sortie {

struct SchedulePicture {
  std::string name;
  Pipeline pipeline;
  StageActions actions;
  Playback playback;
  double ticks_per_unit = 1;  // times are shown in the user's unit
};

std::string schedule_to_text(const SchedulePicture& picture, int columns, bool coloured);
std::string schedule_to_svg(const SchedulePicture& picture);
std::string schedule_to_json(const SchedulePicture& picture);

}  // namespace sortie
