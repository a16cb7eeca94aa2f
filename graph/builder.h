#pragma once

#include "graph/source_map.h"
#include "sortie/operator.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Derives and verifies the Plan of a job that has a program. The same job gives the same Plan on
// every rank. Throws InputError.
plan::Plan build_plan(const Job& job, const SourceMap& map = SourceMap(),
                      const Operators& operators = {});

}  // namespace sortie
