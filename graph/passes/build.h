// What the passes work on. graph/builder.cc lists them. Each reports what is wrong with the job as
// an InputError.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/ir/ir.h"
#include "graph/ir/source_map.h"
#include "graph/ops/op.h"
#include "graph/passes/settings.h"
#include "sortie/plan.pb.h"

namespace sortie {

// Arena offsets and parameter offsets are multiples of this, as cuBLAS likes them.
inline constexpr int64_t kAlignment = 256;

// What repeats a graph that is a loop.
struct Cond {
  int task = 0;  // that errors name
  int stage = 0;
  std::vector<ir::Op> keeps;    // of what comes back
  std::vector<ir::Op> recalls;  // of what goes out
  Attributes attributes;
  plan::Loop loop;  // its depth is found later, and its slots are raised to that
};

// A graph of the Plan in the making. Each lowers its own copy of the program.
struct GraphDraft {
  std::string name;
  bool training = false;
  ir::Program program;
  ir::Nodes nodes;
  std::optional<Cond> cond;
  std::vector<const ir::Link*> sized_by;  // by edge: the job's edge, if that gives its buffer
};

struct Build {
  // `operators` must outlive it too.
  Build(const Job& its_job, const SourceMap& its_map, const Operators& operators = {})
      : job(its_job), map(its_map), registry(operators), settings(read_settings(job, map)) {}

  // Once derive_graph has added it.
  plan::Graph& planned(const GraphDraft& graph) {
    return *plan.mutable_graphs(static_cast<int>(&graph - graphs.data()));
  }

  const Job& job;
  const SourceMap& map;
  OpRegistry registry;
  Settings settings;
  ir::Program program;  // until add_graphs
  std::vector<GraphDraft> graphs;
  plan::Plan plan;
  bool opaque_kernels = false;  // a chain's owner supplies them
};

// For errors: `task "head", op "linear"`.
std::string describe(const ir::Program& program, const ir::Op& op);

}  // namespace sortie
