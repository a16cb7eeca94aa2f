// The passes for a program with loops. A loop becomes a graph of its own, and cuts the other tasks
// into phases that run before, between and after the loops.
#pragma once

#include <string>
#include <vector>

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"
#include "graph/passes/settings.h"
#include "sortie/plan.pb.h"

namespace sortie {

// A COND task is cut in two, so that the program has no cycle.
struct LoopTasks {
  int start = 0;          // gives the body its tensors
  int end = 0;            // has the COND task's own ops, and takes tensors back
  std::vector<int> body;  // what lies between them
  int64_t max_iterations = 0;
};

// Finds each loop's body, and has the cond carry whatever else the body reads. Before sort_tasks.
std::vector<LoopTasks> find_loops(ir::Program& program, const Job& job, const SourceMap& map);

// Places the tasks, and appends a graph for each phase and loop.
void add_phases(plan::Plan& plan, ir::Program program, std::vector<LoopTasks> loops,
                Settings settings, const SourceMap& map);

// Places the tasks of a model that decodes, and appends the one loop that they form.
void add_decoding_loop(plan::Plan& plan, ir::Program program, const Generation& generation,
                       Settings settings, const SourceMap& map);

// A loop's body is `program.order`, and this is its cond.
struct Cond {
  int task = 0;  // that errors name
  int stage = 0;
  std::vector<ir::Op> keeps;    // of what comes back
  std::vector<ir::Op> recalls;  // of what goes out
  Attributes attributes;
  plan::Loop loop;  // its depth is found later, and its slots are raised to that
};

// Appends the loop's graph, with its order and its memory.
void derive_loop(plan::Plan& plan, ir::Program program, Cond cond);

// Starts a new chunk wherever the order changes stage. Chunk 0 is on `first_stage`.
void chunk_by_stage(ir::Program& program, int first_stage);

// Adds a shelf for `value`, and returns its index.
int add_shelf(plan::Plan& plan, const ir::Value& value, int stage, int places);

}  // namespace sortie
