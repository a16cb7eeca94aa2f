#include <fmt/core.h>

#include <algorithm>

#include "base/text.h"
#include "graph/passes/build.h"
#include "graph/passes/delays.h"

namespace sortie {
namespace {

// Far above any real tensor, and low enough that sums of sizes cannot overflow.
constexpr double kMostElements = 1e12;

void check_size(const ir::Value& value) {
  const Shape shape = with_rows(value.type.shape, 1);
  double elements = 1;
  for (const int64_t dim : shape) elements *= static_cast<double>(dim);
  if (std::any_of(shape.begin(), shape.end(), [](int64_t dim) { return dim < 1; })) {
    throw InputError(
        fmt::format("{} would have shape {}; only its first dimension may be kBatch, "
                    "and all others are at least 1",
                    quote(value.name), to_string(value.type.shape)));
  }
  if (elements > kMostElements) {
    throw InputError(fmt::format("{} has shape {}, and the most is {:g} elements",
                                 quote(value.name), to_string(value.type.shape), kMostElements));
  }
}

void check_input_count(const ir::Op& op, const ir::Task& task) {
  const OpDefinition& definition = *op.definition;
  const auto given = std::ssize(op.inputs);
  const auto most = std::ssize(definition.inputs);
  const auto least = most - definition.optional_inputs;
  if (definition.user == nullptr && (given < least || given > most)) {
    throw InputError(fmt::format("it has {}, but takes {}{} ({})", counted(given, "input"),
                                 least < most ? fmt::format("{} to ", least) : "", most,
                                 join(definition.inputs)));
  }
  if (given == 0 && task.type != ir::TaskType::kSource) {
    throw InputError("it has no inputs, so its task needs `type: SOURCE`");
  }
}

void infer(ir::Op& op, ir::Program& program) {
  const OpDefinition& definition = *op.definition;
  const ir::Task& task = program.tasks[op.task];
  check_input_count(op, task);
  std::vector<TensorType> inputs;
  bool reads_rows = false;
  bool variable = !task.amplification.plain() || (definition.user && definition.user->changes_rows);
  for (const ir::ValueId id : op.inputs) {
    inputs.push_back(program.values[id].type);
    reads_rows |= has_rows(inputs.back().shape);
    variable |= program.values[id].variable_rows;
  }
  const std::vector<TensorType> outputs = definition.shapes(inputs, op.attributes);
  const auto unnamed = std::ssize(outputs) - std::ssize(op.outputs);
  if (unnamed < 0 || unnamed > definition.optional_outputs) {
    throw InputError(fmt::format("it makes {}, but the job names {}",
                                 counted(std::ssize(outputs), "output"), op.outputs.size()));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i == op.outputs.size()) {
      const std::string& first = program.values[op.outputs[0]].name;
      op.outputs.push_back(program.add({.name = fmt::format("output{}({})", i, first)}));
    }
    ir::Value& value = program.values[op.outputs[i]];
    value.type = outputs[i];
    value.variable_rows = has_rows(value.type.shape) && (variable || !reads_rows);
    check_size(value);
  }
  for (int i = 0; i < std::ssize(inputs) && definition.initializer != nullptr; ++i) {
    const ir::Value& value = program.values[op.inputs[i]];
    if (value.kind != ir::Value::Kind::kParam || program.params[value.index].init) continue;
    program.params[value.index].init = definition.initializer(i, inputs);
  }
}

std::string explain(const ir::Op& op, const ir::Program& program, std::string_view cause) {
  const bool ends_sentence = cause.ends_with('.') || cause.ends_with('?');
  std::string text =
      fmt::format("{}: {}{}", describe(program, op), cause, ends_sentence ? "" : ".");
  for (const ir::ValueId id : op.inputs) {
    const ir::Value& value = program.values[id];
    text += fmt::format("\n  input {} is {}", quote(value.name), to_string(value.type));
  }
  return text;
}

}  // namespace

// Gives every value its type, and every parameter without an `init` the usual one.
void infer_types(Build& build) {
  ir::Program& program = build.program;
  const SourceMap& map = build.map;
  program.typed = true;
  for (const ir::Value& value : program.values) {
    try {
      check_size(value);
    } catch (const InputError& error) {
      const bool param = value.kind == ir::Value::Kind::kParam;
      map.fail(fmt::format("program.{}[{}]", param ? "param" : "input", value.index),
               fmt::format("{}.", error.what()));
    }
  }
  const auto infer_or_refuse = [&](ir::Op& op) {
    try {
      infer(op, program);
    } catch (const std::exception& error) {  // a user's shape rule may throw anything
      map.fail(op.field, explain(op, program, error.what()));
    }
  };
  type_delayed_values(program, infer_or_refuse, map);
  for (const int task : program.order) {
    std::ranges::for_each(program.tasks[task].ops, infer_or_refuse);
  }
  for (ir::Param& param : program.params) {
    if (!param.init) param.init = {ir::Initializer::Kind::kNormal, 0.02};
  }
}

}  // namespace sortie
