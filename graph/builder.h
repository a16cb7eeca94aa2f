#pragma once

#include "graph/ir/source_map.h"
#include "sortie/operator.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Throws InputError unless the job's settings, and the names and types of its program, are sound.
// Its data can then be opened, which tells the steps that the Plan needs.
void check_program(const Job& job, const SourceMap& map, const Operators& operators);

// Derives and verifies the Plan of a job that has a program. The same job gives the same Plan on
// every rank. Throws InputError.
plan::Plan build_plan(const Job& job, const SourceMap& map = SourceMap(),
                      const Operators& operators = {});

}  // namespace sortie
