#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "graph/ir/source_map.h"
#include "sortie/operator.h"
#include "sortie/plan.pb.h"

namespace sortie {

struct Build;

// Hears of each pass once it has run, with the IR or the Plan as it then is.
using PassObserver = std::function<void(std::string_view pass, const std::string& printed)>;

// Throws InputError unless the job's settings, and the names and types of its program, are sound.
// Its data can then be opened, which tells the steps that the Plan needs.
void check_program(const Job& job, const SourceMap& map, const Operators& operators);

// Derives and verifies the Plan of a job that has a program. The same job gives the same Plan on
// every rank. Throws InputError.
plan::Plan build_plan(const Job& job, const SourceMap& map = SourceMap(),
                      const Operators& operators = {}, const PassObserver& observer = {});

// Runs the listed passes from `first` through `last`.
void run_passes(Build& build, std::string_view first, std::string_view last,
                const PassObserver& observer = {});

}  // namespace sortie
