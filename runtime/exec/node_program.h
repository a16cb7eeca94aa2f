#pragma once

#include <string>
#include <vector>

#include "runtime/exec/action.h"
#include "runtime/exec/worker.h"

namespace sortie {

namespace plan {
class Node;
}

// A node's instructions, ready to run. A firing that has to wait resumes where it stopped.
class NodeProgram {
 public:
  NodeProgram(const plan::Graph& graph, int node, RankState& rank, Buffers& buffers);

  // See Worker for these three.
  [[nodiscard]] bool fire(int firing, bool run_ops);
  Worker::Ahead run_ahead(int firing);
  std::string awaited() const;

  bool has_begun() const { return phase_ != Phase::kClaiming; }

 private:
  struct Operand {
    Buffer* buffer;
    bool has_rows;
    bool own;  // this node writes it, so it goes by the outgoing token
    SequenceCut* cut = nullptr;
  };
  struct Step {
    const plan::Instruction* instruction;
    std::vector<Operand> operands;  // inputs, then outputs
    std::vector<Tensor> tensors;
    Action action;
    Action inspection;
    size_t first_paired = 0;  // inputs before this one keep their own rows
  };
  enum class Phase { kClaiming, kBinding, kActing, kInspecting };

  void find_transferred_buffers(int id, Buffers& buffers);
  Step compile(const plan::Instruction& instruction, int id, Buffers& buffers) const;
  bool begin(int firing);
  bool claim();
  bool run_next_step();
  void finish(bool ran_ops);
  void bind(Step& step);
  bool run(Step& step);
  std::string describe(const plan::Instruction& instruction) const;
  [[noreturn]] void fail(const Step& step, const std::exception& error) const;

  const plan::Graph& graph_;
  const plan::Node& node_;
  RankState& rank_;
  std::vector<Step> steps_;
  std::vector<Buffer*> received_;
  std::vector<Buffer*> refilled_;  // by a receive, of those that it reads
  std::vector<Buffer*> sent_;      // of those that it writes
  std::vector<Buffer*> written_;   // that outlive a firing
  int finished_ = 0;               // firings of this round
  int finished_early_ = 0;         // whose turn has yet to come

  // The firing under way.
  Phase phase_ = Phase::kClaiming;
  size_t next_step_ = 0;
  int incoming_token_ = 0;
  int outgoing_token_ = 0;
  ActionCall call_;
};

}  // namespace sortie
