#include <fmt/core.h>

#include "graph/verifier/checks.h"
#include "kernels/instruction.h"
#include "kernels/schema.h"

namespace sortie::verifier {
namespace {

// Throws InputError.
void check_operands(const Subject& subject, const plan::Instruction& instruction, int mp_rank) {
  KernelSpec spec = kernel_spec_of(subject.plan, subject.graph, instruction, mp_rank);
  spec.max_rows = kBatch;  // so that no other axis passes for the rows
  for (int input = 0; input < instruction.inputs_size(); ++input) {
    for (int output = 0; output < instruction.outputs_size(); ++output) {
      const int storage = subject.storage_of(instruction.outputs(output));
      if (storage != subject.storage_of(instruction.inputs(input))) continue;
      if (may_overlap(spec, input, output)) continue;
      throw InputError("it would overwrite its input in " + subject.storage_name(storage) + ".");
    }
  }
  checked(std::move(spec));
}

}  // namespace

void check_kernels(const Subject& subject) {
  for (int id = 0; id < subject.graph.nodes_size(); ++id) {
    const auto& instructions = subject.graph.nodes(id).instructions();
    for (int i = 0; i < instructions.size(); ++i) {
      if (instructions[i].kind() != plan::Instruction::KERNEL) continue;
      try {
        // The first rank has the largest shards, and the last the smallest.
        const int last = subject.plan.mesh().mp() - 1;
        check_operands(subject, instructions[i], 0);
        if (last > 0) check_operands(subject, instructions[i], last);
      } catch (const InputError& error) {
        subject.fail(
            fmt::format("in instruction {} of {}, {}", i, subject.node_name(id), error.what()));
      }
    }
  }
}

}  // namespace sortie::verifier
