#include "kernels/instruction.h"

#include "proto/views.h"

namespace sortie {

KernelSpec kernel_spec_of(const plan::Plan& plan, const plan::Graph& graph,
                          const plan::Instruction& instruction, int mp_rank) {
  KernelSpec spec{.type = instruction.type(),
                  .attributes = attributes_of(instruction.attrs()),
                  .accumulate = instruction.accumulate(),
                  .max_rows = plan.max_rows(),
                  .mp_size = plan.mesh().mp(),
                  .mp_rank = mp_rank};
  const auto operand = [&](int id) {
    const plan::Value& value = graph.values(id);
    return KernelSpec::Operand{dtype_of(value.dtype()), shard_of(value, spec.mp_size, mp_rank)};
  };
  for (const int id : instruction.inputs()) spec.inputs.push_back(operand(id));
  for (const int id : instruction.outputs()) spec.outputs.push_back(operand(id));
  return spec;
}

}  // namespace sortie
