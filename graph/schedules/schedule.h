// A schedule is the order in which each stage wants to work. A new one is a file in this folder
// and a line in registry.cc.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sortie {

struct Action {
  enum Kind : uint8_t {
    kForward,   // F
    kBackward,  // B: I and W together, with the gradient sent after both
    kInput,     // I: the gradient of the chunk's inputs
    kWeight,    // W: the gradient of its parameters, some time after its I
  };
  int chunk = 0;
  Kind kind = kForward;
  int micro_batch = 0;

  bool operator==(const Action&) const = default;
};

using StageActions = std::vector<std::vector<Action>>;

// For one micro-batch. Costs are integers, so that every rank finds the same order.
struct ChunkCost {
  int64_t forward = 1;
  int64_t input = 1;
  int64_t weight = 1;
};

// A chunk is a virtual stage: one visit of a micro-batch to a stage. Data flows from lower chunks
// to higher ones.
struct Pipeline {
  int stages = 1;
  std::vector<int> stage_of_chunk;
  int micro_batches = 1;
  std::vector<ChunkCost> costs;  // by chunk; if empty, all are alike
  int64_t link = 0;              // the latency between two stages, in the unit of the costs

  int chunks() const { return static_cast<int>(stage_of_chunk.size()); }
  ChunkCost cost(int chunk) const { return costs.empty() ? ChunkCost{} : costs[chunk]; }
};

// What a job's schedule fixes before its tasks are placed.
struct ScheduleChoice {
  std::string name;                 // or the path of a file
  std::vector<int> stage_of_chunk;  // the virtual stages, which pins count
  bool splits_backward = false;     // it may have I and W; a file may have B beside them
  int max_in_flight = 0;            // auto keeps to it; 0 is no limit
  StageActions written;             // a file's actions
  int written_micro_batches = 0;

  int chunks() const { return static_cast<int>(stage_of_chunk.size()); }
};

// Each stage's actions: for every chunk and micro-batch an F, and either a B or an I and a W. They
// cannot deadlock. The pipeline's chunks may be fewer than the choice's, as when some have no task,
// or other ones, as when pins lead back to an earlier stage. A file may take the micro-batches of a
// chunk in any order.
StageActions actions_for(const ScheduleChoice& choice, const Pipeline& pipeline);

}  // namespace sortie
