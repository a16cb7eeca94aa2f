#pragma once

#include "kernels/kernel.h"

namespace sortie {

namespace plan {
class Graph;
class Instruction;
class Plan;
}  // namespace plan

// What one mp rank makes of an instruction.
KernelSpec kernel_spec_of(const plan::Plan& plan, const plan::Graph& graph,
                          const plan::Instruction& instruction, int mp_rank);

}  // namespace sortie
