#pragma once

#include <string>
#include <vector>

#include "runtime/exec/action.h"

namespace sortie {

namespace plan {
class Node;
}

// A node's instructions, ready to run. A firing that has to wait resumes where it stopped.
class NodeProgram {
 public:
  NodeProgram(const plan::Graph& graph, int node, RankState& rank, Buffers& buffers);

  // See Worker::fire and Worker::awaited.
  [[nodiscard]] bool fire(int firing, bool run_ops);
  std::string awaited() const;

 private:
  struct Operand {
    Buffer* buffer;
    bool has_rows;
    bool own;  // this node writes it, so it goes by the outgoing token
  };
  struct Step {
    const plan::Instruction* instruction;
    std::vector<Operand> operands;  // inputs, then outputs
    std::vector<Tensor> tensors;
    Action action;
    Action inspection;
  };
  enum class Phase { kClaiming, kBinding, kActing, kInspecting };

  void find_transferred_buffers(int id, Buffers& buffers);
  Step compile(const plan::Instruction& instruction, int id, Buffers& buffers) const;
  bool claim();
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

  // The firing under way.
  Phase phase_ = Phase::kClaiming;
  size_t next_step_ = 0;
  int incoming_token_ = 0;
  int outgoing_token_ = 0;
  Call call_;
};

}  // namespace sortie
