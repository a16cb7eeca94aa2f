#pragma once

#include "sortie/timings.pb.h"

namespace sortie {

// What all tasks of a trial took in a step.
double tasks_ms(const timing::Timings& trial);

// Adds what each task costs for one micro-batch of `rows`, at the pace of the slowest replica.
void add_task_costs(const timing::Timings& trial, double rows, timing::Costs& costs);

}  // namespace sortie
