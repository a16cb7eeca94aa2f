#pragma once

#include <vector>

#include "graph/ir/ir.h"

namespace sortie {

// Appends the ops that stand for `origin`, or for its gradient.
class Emitter {
 public:
  Emitter(ir::Program& program, std::vector<ir::Op>& ops, const ir::Op& origin)
      : program_(program), ops_(ops), origin_(origin) {}

  const ir::Value& operator[](ir::ValueId id) const { return program_.values[id]; }
  const OpDefinition& definition() const { return *origin_.definition; }
  const Attributes& attributes() const { return origin_.attributes; }
  ir::ValueId input(int index) const { return origin_.inputs[index]; }
  const std::vector<ir::ValueId>& inputs() const { return origin_.inputs; }
  int input_count() const { return static_cast<int>(origin_.inputs.size()); }
  int output_count() const { return static_cast<int>(origin_.outputs.size()); }

  // Appends `op`, whose outputs exist already.
  void emit(ir::Op op) {
    op.task = origin_.task;
    op.field = origin_.field;
    op.definition = origin_.definition;
    ops_.push_back(std::move(op));
  }

 protected:
  ir::Program& program_;
  std::vector<ir::Op>& ops_;
  const ir::Op& origin_;
};

}  // namespace sortie
