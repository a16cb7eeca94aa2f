// The report's pictures, as HTML with inline SVG. Colours come from the page's classes.
#pragma once

#include <string>
#include <vector>

#include "tools/report/run_record.h"

namespace sortie {

// The class that gives an element the activity's colour.
std::string colour_class(timing::Activity activity);

// Round numbers from `low` to `high`, about `count` of them.
std::vector<double> ticks_between(double low, double high, int count);

// Over steps. `line` must not be empty.
std::string draw_curve(const RunRecord::Series& line, const RunRecord::Series& dots = {});
std::string draw_timeline(const timing::Timings& timings);
std::string draw_task_graph(const timing::Shape& shape);

}  // namespace sortie
